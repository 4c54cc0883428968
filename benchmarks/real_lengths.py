"""A step on word problems with worked answers, beside the same job in TRL's GRPOTrainer.

A shared machine's speed changes within minutes, so postrain runs both before and after TRL, and their mean counts.
"""

import json
import tempfile
from statistics import fmean

from benchmarks import occupancy
from benchmarks.harness import NO_CHECKS, baseline, watched
from postrain.nvfp4.cpu import NATIVE_BF16
from postrain.store.run_folder import RunFolder

_STEPS = 1
_EXPERIMENT = "word_problems"


def _underfull_share(output: str) -> float:
    """Returns the share of the sampling time in which under half of a step's sequences were left."""
    steps = [json.loads(line)["calls"] for line in output.splitlines() if line.startswith(occupancy.PREFIX)]
    underfull = sum(seconds for calls in steps for seconds, count in calls if count < calls[0][1] / 2)
    return underfull / sum(seconds for calls in steps for seconds, _ in calls)


def _postrain_step() -> float:
    """Prints the figures of a step, and returns its seconds."""
    with tempfile.TemporaryDirectory() as run:
        settings = f"+experiment={_EXPERIMENT}", f"run.dir={run}", f"run.steps={_STEPS}", "eval.size=0"
        output, peak = watched(occupancy.__name__, *settings, "cluster.device=cpu", *NO_CHECKS)
        lines = RunFolder(run).read_metrics()
        prompt = fmean(len(sample["prompt_ids"]) for sample in RunFolder(run).read_samples(1))
    mean = {key: fmean(line[key] for line in lines) for key in lines[0]}
    phases = ", ".join(f"{phase} {mean[f'time/{phase}']:.1f} s" for phase in ("rollout", "reward", "train", "sync"))
    print(
        f"postrain: {mean['time/step']:.1f} s a step ({phases}), {peak:.2f} GB. "
        f"{prompt:.0f} + {mean['length/mean']:.0f} tokens a sample, {mean['length/truncated']:.0%} truncated. "
        f"It samples {mean['tokens_per_s/rollout']:.0f} tokens a second, and trains {mean['tokens_per_s/train']:.0f}. "
        f"The batch is under half full for {_underfull_share(output):.0%} of the sampling.",
        flush=True,
    )
    return mean["time/step"]


def main() -> None:
    before = _postrain_step()
    dtype = "bfloat16" if NATIVE_BF16 else "float32"  # whichever is faster here
    trl, trl_peak = baseline("trl", dtype, _STEPS, _EXPERIMENT)
    ours = fmean([before, _postrain_step()])
    print(
        f"TRL in {dtype}: {fmean(trl['seconds']):.1f} s a step, {trl_peak:.2f} GB, {fmean(trl['lengths']):.0f} tokens "
        f"a completion. postrain is {fmean(trl['seconds']) / ours:.1f} times as fast."
    )
