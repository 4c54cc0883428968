"""Finds the checkpoint that `checkpoint.best` asks for. The run's metrics and checkpoints are all the state it has."""

from collections.abc import Collection, Mapping

from postrain.config import CheckpointConfig, Config
from postrain.errors import PostrainError, suggest
from postrain.store.run_folder import RunFolder
from postrain.tasks.data.prompts import Prompts


def best_step(config: CheckpointConfig, folder: RunFolder, coming: Collection[int] = ()) -> int | None:
    """Returns the step with the best value of the metric among those saved or `coming`. Of equals, the first wins."""
    if config.best is None:
        return None
    steps = {*folder.checkpoints(), *coming}
    values = {line["step"]: line[config.best] for line in folder.read_metrics() if config.best in line}
    choose = max if config.best_is == "max" else min
    return choose((step for step in values if step in steps), key=values.__getitem__, default=None)


def require_set(run: Config, prompts: Prompts) -> None:
    """Refuses an evaluation's metric that the held-out prompts cannot give, before the engines load."""
    config = run.checkpoint
    parts = (config.best or "").split("/")
    if "reward" in parts and not run.has_reward:
        raise PostrainError(f"checkpoint.best={config.best} needs a reward.fn, and in SFT eval.generate=true.")
    if parts[0] != "eval":
        return
    if not prompts.held_out:
        raise PostrainError(f"checkpoint.best={config.best} needs held-out prompts. Set data.eval and eval.size.")
    if len(parts) > 2 and parts[1] not in (*prompts.held_out_sets, "rewards", "tools"):
        hint = suggest(parts[1], set(prompts.held_out_sets))
        raise PostrainError(f"checkpoint.best={config.best}: there is no held-out set {parts[1]}. {hint}")


def require_metric(config: CheckpointConfig, line: Mapping[str, float]) -> None:
    """Refuses a name that the first line which could have it lacks."""
    name = config.best or ""
    could_have_it = ("time/eval" if name.startswith("eval/") else "time/step") in line
    if name and could_have_it and name not in line:
        raise PostrainError(f"checkpoint.best={name} is not a metric of this run. {suggest(name, line)}")
