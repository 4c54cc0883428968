"""The config with which a stored run is evaluated. Its folder may be someone else's."""

from collections.abc import Sequence
from pathlib import Path

from postrain.config import Config, EnvConfig, changed, listed, value_of
from postrain.errors import PostrainError
from postrain.hydra_config import saved_config
from postrain.hydra_config.overrides import parse_overrides
from postrain.monitor.console import say
from postrain.store.run_folder import run_and_checkpoint
from postrain.tasks.builtin_rewards.judge import JUDGE, note_of_use
from postrain.tasks.user_code import has_run

_CODE_KEYS = {"reward.fn", "env.cls", "env.tools", "env.agent"}


def config_of_run(path: Path, overrides: Sequence[str]) -> Config:
    """Returns the config that evaluates a run's newest checkpoint, or the one at `path`, with `key=value` changes."""
    run, checkpoint = run_and_checkpoint(path)
    trained = saved_config(run.config)
    config = saved_config(run.config, overrides)
    for name in set(listed(config.data.eval)) & set(listed(trained.data.train)):
        held_out = trained.eval.size if config.data.eval == trained.data.eval else 0
        if config.eval.size > held_out and Path(name).expanduser().is_file():
            say(f"Warning: {name} is training data, of which the run held out {held_out} prompts at most.")
    typed = {override.key_or_group for override in parse_overrides(overrides)}
    _require_trust(config, typed, run.config)
    if "cluster.address" not in typed and config.cluster.address != "auto":
        config.cluster.address = None
    for key in {"host", "port"} - {name.removeprefix("env.") for name in typed}:
        setattr(config.env, key, getattr(EnvConfig(), key))
    return changed(config, {"run.dir": str(run.path), "lora.init_from": str(checkpoint)})


def _require_trust(config: Config, typed: set[str], origin: Path) -> None:
    """Keeps a folder from deciding which code runs, or where a key is sent."""
    for key in sorted(_CODE_KEYS - typed):
        if foreign := [name for name in listed(value_of(config, key)) if ".py:" in name and not has_run(name)]:
            raise PostrainError(
                f"{origin} asks to run {foreign[0]}, which you have not run before. "
                f"If you trust that file, add {key} to the command."
            )
    judge = config.judge
    if JUDGE in listed(config.reward.fn) and "judge.url" not in typed and not note_of_use(judge).exists():
        raise PostrainError(
            f"{origin} asks to send samples, and the key in {judge.key_variable}, to {judge.url}, which you have not "
            "done before. If you trust that server, add judge.url to the command."
        )
