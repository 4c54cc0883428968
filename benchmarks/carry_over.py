"""Trained tokens per second with and without carry-over, on the same word problems.

The limit is high, so that the longest answers are not cut off.
"""

import tempfile

from benchmarks.harness import NO_CHECKS, watched
from postrain.store.run_folder import RunFolder

_SETTINGS = (
    "+experiment=word_problems",
    "run.steps=5",
    "rollout.group_size=4",
    "rollout.max_tokens=768",
    "eval.size=0",
)


def main() -> None:
    for carry_over in ("false", "true"):
        with tempfile.TemporaryDirectory() as run:
            watched("postrain.run", *_SETTINGS, f"rollout.carry_over={carry_over}", f"run.dir={run}", *NO_CHECKS)
            folder = RunFolder(run)
            lines = folder.read_metrics()
            samples = [sample for step in folder.sample_files() for sample in folder.read_samples(step)]
        lengths = sorted(len(sample["completion_ids"]) for sample in samples)
        seconds = {phase: sum(line[f"time/{phase}"] for line in lines) for phase in ("step", "rollout", "train")}
        print(
            f"carry_over={carry_over}: {sum(lengths) / seconds['step']:.1f} trained tokens a second. "
            f"{seconds['rollout']:.0f} s to sample and {seconds['train']:.0f} s to train. "
            f"Lengths: median {lengths[len(lengths) // 2]}, longest {lengths[-1]}, {sum(lengths)} in all. "
            f"Staleness up to {max(line['staleness'] for line in lines)}.",
            flush=True,
        )
