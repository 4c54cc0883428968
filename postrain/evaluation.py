"""Scores a base model or a trained adapter on the held-out prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from postrain.algo.estimates import mean_reward, pass_at
from postrain.batch import Collector
from postrain.config import Config, changed, listed, value_of
from postrain.errors import PostrainError
from postrain.hydra_config import parse_overrides, saved_config
from postrain.job import Job
from postrain.session import Session
from postrain.tasks.summary import rewards_of
from postrain.tasks.user_code import has_run
from postrain.tracking.console import say
from postrain.tracking.run_folder import run_and_checkpoint


def config_of_run(path: Path, overrides: Sequence[str]) -> Config:
    run, checkpoint = run_and_checkpoint(path)
    trained, config = saved_config(run.config), saved_config(run.config, overrides)
    for name in set(listed(config.data.eval)) & set(listed(trained.data.train)):
        held_out = trained.eval.size if config.data.eval == trained.data.eval else 0
        if config.eval.size > held_out and Path(name).expanduser().is_file():
            say(f"Warning: {name} is training data, of which the run held out {held_out} prompts at most.")
    # The folder may be someone else's, and must not decide which code runs or which cluster is joined.
    typed = {override.key_or_group for override in parse_overrides(overrides)}
    for key in {"reward.fn", "env.cls"} - typed:
        if foreign := [name for name in listed(value_of(config, key)) if ".py:" in name and not has_run(name)]:
            raise PostrainError(
                f"{run.config} asks to run {foreign[0]}, which you have not run before. "
                f"If you trust that file, add {key} to the command."
            )
    if "cluster.address" not in typed and config.cluster.address != "auto":
        config.cluster.address = None
    return changed(config, {"run.dir": str(run.path), "lora.init_from": str(checkpoint)})


def evaluate(session: Session, config: Config, samples: int | None, threshold: float) -> dict[str, Any]:
    """Of the adapter that `lora.init_from` names, or else of the base. A sample passes with `threshold` or more."""
    samples = config.rollout.group_size if samples is None else samples
    if samples < 1:
        raise PostrainError("--samples must be at least 1.")
    # Several samples need a temperature to differ.
    temperature = config.eval.temperature or (config.rollout.temperature if samples > 1 else 0.0)
    logs = Path(config.run.dir) / "evaluate"  # leaves the run's own logs and audit alone
    job = Job(changed(config, {"run.dir": str(logs), "run.steps": 0}))
    if not (prompts := job.task.prompts.held_out):
        raise PostrainError("There is nothing to evaluate on. Set data.eval, and eval.size to the number of prompts.")
    engines = session.load(job).engines
    engines.on_trainers("reset", job.config)
    if job.warm_start:
        engines.on_trainers("warm_start", job.warm_start.folder)
    engines.sync(0)
    groups = list(
        map(rewards_of, Collector(job.config, job.task, engines).play(prompts, samples, temperature, "eval", {}))
    )
    passed = [sum(reward >= threshold for reward in group) for group in groups]
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    estimates = {"reward": mean_reward(list(filter(None, groups)))} | {
        f"pass@{k}": pass_at(k, passed, samples) for k in sizes
    }
    return {
        "adapter": config.lora.init_from,
        "prompts": len(prompts),
        "samples": samples,
        "temperature": temperature,
        "failed": len(prompts) * samples - sum(map(len, groups)),
        "estimates": {name: estimate._asdict() for name, estimate in estimates.items()},
    }


def as_text(result: dict[str, Any]) -> str:
    head = (
        f"{result['adapter'] or 'The base model'}: {result['prompts']} prompts x {result['samples']} samples at "
        f"temperature {result['temperature']:g}, {result['failed']} without a reward. With 95% intervals:"
    )
    lines = (
        f"{name:<9}{e['value']:7.3f}  ({e['low']:.3f} to {e['high']:.3f})" for name, e in result["estimates"].items()
    )
    return "\n".join([head, *lines])
