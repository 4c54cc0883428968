"""Scores a base model or a trained adapter on the held-out prompts."""

import os
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from postrain.algo.intervals import mean_reward, pass_at
from postrain.config import Config, changed, listed, value_of
from postrain.errors import PostrainError
from postrain.hydra_config import checked, saved_config
from postrain.hydra_config.overrides import parse_overrides
from postrain.monitor.console import figure, say
from postrain.orchestrator.collector import EVALUATION, Collector
from postrain.orchestrator.held_out import held_out_trained_on
from postrain.orchestrator.job import Job
from postrain.session import Session
from postrain.store.run_folder import run_and_checkpoint
from postrain.tasks.scoring.arguments import TrainerState, trainer_state
from postrain.tasks.summary import rewards_of
from postrain.tasks.user_code import has_run


def config_of_run(path: Path, overrides: Sequence[str]) -> Config:
    """Returns the config that evaluates a run's newest checkpoint, or the one at `path`, with `key=value` changes."""
    run, checkpoint = run_and_checkpoint(path)
    trained = saved_config(run.config)
    config = saved_config(run.config, overrides)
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


def _may_write(path: Path) -> bool:
    return os.access(next(each for each in (path, *path.parents) if os.access(each, os.F_OK)), os.W_OK)


def _own_folder(run: Path) -> Path:
    """Chooses where an evaluation writes, so that it leaves the run's own logs and audit alone."""
    folder = run / "evaluate"
    if _may_write(folder) and all(map(_may_write, folder.rglob("*"))):
        return folder
    folder = Path(tempfile.gettempdir()) / f"postrain-evaluate-{uuid.uuid4().hex[:8]}"
    say(f"{run} is read-only, so this evaluation logs to {folder / 'logs'}")
    return folder


def _estimates(rows: Sequence[tuple[bytes, list[float]]], samples: int, threshold: float) -> dict[str, Any] | None:
    """Returns the estimates from each row's key and rewards, or None if no row has a reward."""
    if not (scored := [(key, rewards) for key, rewards in rows if rewards]):
        return None
    estimates = {"reward": mean_reward([rewards for _, rewards in scored], [key for key, _ in scored])}
    passed = [sum(reward >= threshold for reward in rewards) for _, rewards in rows]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        estimates[f"pass@{k}"] = pass_at(k, passed, samples, [key for key, _ in rows])
    return {name: estimate._asdict() for name, estimate in estimates.items()}


def evaluate(session: Session, config: Config, samples: int | None, threshold: float) -> dict[str, Any]:
    """Returns the held-out reward and pass@k of the adapter that `lora.init_from` names, or else of the base.

        with Session() as session:
            result = evaluate(session, config_of_run(Path("runs/mine"), []), samples=8, threshold=1.0)
        result["estimates"]["pass@8"]  # {"value": ..., "low": ..., "high": ...}, a 95% interval

    Each prompt gets `samples` samples, or `rollout.group_size` for None. One passes if its reward reaches `threshold`.
    """
    config = checked(config)
    samples = config.rollout.group_size if samples is None else samples
    if samples < 1:
        raise PostrainError("--samples must be at least 1.")
    # Several samples need a temperature to differ.
    temperature = config.eval.temperature or (config.rollout.temperature if samples > 1 else 0.0)
    folder = _own_folder(Path(config.run.dir).expanduser().absolute())
    job = Job(changed(config, {"run.dir": str(folder), "run.steps": 0}))
    manifest = job.start.warm_start.manifest if job.start.warm_start else None
    state = trainer_state(config, manifest.progress.step if manifest else 0)
    with closing(job.task.reward):
        return _evaluate(session, job, state, samples, temperature, threshold)


def _evaluate(
    session: Session, job: Job, state: TrainerState, samples: int, temperature: float, threshold: float
) -> dict[str, Any]:
    if not (prompts := job.task.prompts.held_out):
        raise PostrainError("There is nothing to evaluate on. Set data.eval, and eval.size to the number of prompts.")
    engines = session.load(job).engines
    job.start.load_into(engines.trainers)
    engines.weight_sync.push(0)
    collector = Collector(job.config, job.task, engines.samplers.replicas)
    groups = collector.sample_groups(prompts, samples, temperature, EVALUATION, state, {})
    keys = job.task.prompts.held_out_keys.keys
    rows = list(zip(keys, map(rewards_of, groups), strict=True))
    if (estimates := _estimates(rows, samples, threshold)) is None:
        raise PostrainError("No sample has a reward, so there is nothing to estimate. The lines above say why.")
    seen = held_out_trained_on(job.task.prompts, job.start)
    unseen = [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen] if seen else []
    return {
        "adapter": job.config.lora.init_from,
        "prompts": len(prompts),
        "distinct_prompts": len(set(keys)),
        "trained_on": None if seen is None else sum(seen),
        "samples": samples,
        "temperature": temperature,
        "failed": sum(samples - len(rewards) for _, rewards in rows),
        "estimates": estimates,
        "held_out_estimates": _estimates(unseen, samples, threshold),
        "logs": str(job.folder.logs),
    }


def _lines(estimates: dict[str, Any]) -> list[str]:
    return [
        f"{name:<9}{figure(e['value'], '7.3f')}  ({figure(e['low'], '.3f')} to {figure(e['high'], '.3f')})"
        for name, e in estimates.items()
    ]


def as_text(result: dict[str, Any]) -> str:
    distinct = f" ({result['distinct_prompts']} distinct)" if result["distinct_prompts"] < result["prompts"] else ""
    lines = [
        f"{result['adapter'] or 'The base model'}: {result['prompts']} prompts{distinct} x {result['samples']} samples "
        f"at temperature {result['temperature']:g}, {result['failed']} without a reward. With 95% intervals:",
        *_lines(result["estimates"]),
    ]
    if trained_on := result["trained_on"]:
        lines.append(f"The adapter was trained on {trained_on} of these prompts.")
        if held_out := result["held_out_estimates"]:
            lines += [f"On the other {result['prompts'] - trained_on}:", *_lines(held_out)]
    return "\n".join(lines)
