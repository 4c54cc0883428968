"""The smoke run with ten times the samples per step, and with 500 steps."""

import contextlib
import io
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import NO_CHECKS
from postrain.config import changed
from postrain.hydra_config import load_config
from postrain.orchestrator.job import Job
from postrain.session import Session
from postrain.store.run_folder import RunFolder

_LONG_STEPS = 500
_STRETCH = 50


def _megabytes(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def _run(prompts: int, steps: int) -> tuple[list[float], list[dict[str, float]]]:
    """For each step, the time since the one before, and each process's peak of private memory."""
    settings = [
        f"rollout.prompts_per_step={prompts}",
        "trainer.skip_zero_advantage=false",
        "optim.lr=1e-4",
        "eval.size=0",
    ]
    with tempfile.TemporaryDirectory() as run, Session() as session, contextlib.redirect_stdout(io.StringIO()):
        config = changed(
            load_config(["+experiment=smoke", *NO_CHECKS, *settings]), {"run.dir": run, "run.steps": steps}
        )
        engines = session.load(Job(config)).engines
        folder = RunFolder(Path(run))
        done = threading.Event()
        trainer, sampler = (psutil.Process(actor.place.pid) for actor in engines.actors)
        processes = {"trainer": trainer, "sampler": sampler, "driver": psutil.Process()}
        ends = [time.perf_counter()]
        peaks = [dict.fromkeys(processes, 0.0) for _ in range(steps)]

        def watch() -> None:
            while not done.wait(0.02) and len(ends) <= steps:
                step = len(ends)
                peaks[step - 1] = {name: max(peaks[step - 1][name], _megabytes(p)) for name, p in processes.items()}
                if (folder.path / f"samples/step_{step:06d}.jsonl").exists():
                    ends.append(time.perf_counter())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            session.train(config)
        finally:
            done.set()
            watcher.join()
    return [end - start for start, end in pairwise(ends)], peaks


def _show(label: str, seconds: list[float], peaks: list[dict[str, float]]) -> None:
    memory = ", ".join(f"{name} {max(step[name] for step in peaks):.0f} MB" for name in peaks[0])
    print(f"{label}: {median(seconds):.2f} s a step; {memory}", flush=True)


def main() -> None:
    seconds, peaks = _run(prompts=4, steps=_LONG_STEPS)
    for first in (1, _STRETCH, _LONG_STEPS // 2, _LONG_STEPS - _STRETCH):
        last = min(first + _STRETCH, 12) if first == 1 else first + _STRETCH
        _show(f"32 samples, steps {first + 1} to {last}", seconds[first:last], peaks[first:last])
    seconds, peaks = _run(prompts=40, steps=12)
    _show("320 samples, steps 2 to 12", seconds[1:], peaks[1:])
