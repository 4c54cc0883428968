"""What a run does beside its engines' work, at the sizes of `glm_nvfp4` and at a tenth of them.

A step has 256 made-up samples of 6,000 tokens, with routes for 78 layers. The metrics are a smoke run's, repeated.
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import NO_CHECKS, watched
from postrain.config import Config, changed
from postrain.guard.actions import Guard
from postrain.hydra_config import saved_config
from postrain.orchestrator.advantages import samples_of
from postrain.orchestrator.job import Job
from postrain.orchestrator.sample_records import sample_records
from postrain.report.page import write_report
from postrain.samples import Completion
from postrain.store.run_folder import RunFolder, write_lines
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.summary import Group, summarize
from postrain.trainer.packing import build_pack, plan_packs

_PROMPT_TOKENS = 1000
_COMPLETION_TOKENS = 5000
_GROUP_SIZE = 8
_PACK_TOKENS = 16384
_LAYERS = 78
_ROUTES = np.zeros((_PROMPT_TOKENS + _COMPLETION_TOKENS, _LAYERS, 8), np.uint8)


def _group(generator: random.Random) -> Group:
    def ids(count: int) -> list[int]:
        return generator.choices(range(150_000), k=count)

    def episode(prompt: Prompt) -> Episode:
        logprobs = [-generator.random() for _ in range(_COMPLETION_TOKENS)]
        completion = Completion(ids(_COMPLETION_TOKENS), logprobs, "stop", 0, _ROUTES)
        return Episode(prompt, completion, [{"role": "assistant", "content": "word " * _COMPLETION_TOKENS}], 0.5)

    return list(map(episode, [Prompt("word " * _PROMPT_TOKENS, ids(_PROMPT_TOKENS), {}, "")] * _GROUP_SIZE))


def _assemble(groups: list[Group]) -> None:
    summarize(groups)
    samples = [sample for group in groups for episode in group for sample in samples_of(episode)]
    for trees in plan_packs(samples, _PACK_TOKENS, replicas=1, share=True)[0]:
        pack = build_pack(samples, trees, True, 8, torch.device("cpu"))
        for layer in range(_LAYERS):
            pack.routes_in(layer)


def _log(folder: RunFolder, groups: list[Group]) -> None:
    samples = [[sample for episode in group for sample in samples_of(episode)] for group in groups]
    folder.log_samples(1, sample_records(groups, samples))


def _resume(folder: RunFolder, config: Config, steps: int, line: dict[str, float]) -> None:
    Job(config).task.close()
    folder.begin(config, steps)
    Guard(config, folder, steps).observe(steps + 1, dict(line))


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def _at_size(folder: RunFolder, groups: int, steps: int) -> dict[str, float]:
    config = changed(saved_config(folder.config), {"run.steps": steps + 1})
    line = folder.read_metrics()[-1]
    write_lines(folder.metrics, [line | {"step": step} for step in range(1, steps + 1)])
    batch = [_group(random.Random(number)) for number in range(groups)]
    seconds = {"assembling a batch": _seconds(_assemble, batch), "its sample log": _seconds(_log, folder, batch)}
    first = folder.sample_files()[1]
    for step in range(2, steps + 1):
        (path := first.with_name(f"step_{step:06d}.jsonl")).unlink(missing_ok=True)
        path.hardlink_to(first)
    seconds["resuming"] = _seconds(_resume, folder, config, steps, line)
    return seconds | {"the report": _seconds(write_report, folder.path)}


def main() -> None:
    with tempfile.TemporaryDirectory() as run:
        watched("postrain.run", "+experiment=smoke", f"run.dir={run}", "run.steps=1", "eval.size=0", *NO_CHECKS)
        folder = RunFolder(Path(run))
        _at_size(folder, 1, 2)  # imports what is needed
        for groups, steps in ((3, 100), (32, 1000)):
            times = ", ".join(f"{name} {value:.2f} s" for name, value in _at_size(folder, groups, steps).items())
            print(f"{groups * _GROUP_SIZE} samples a step, {steps} steps: {times}", flush=True)
