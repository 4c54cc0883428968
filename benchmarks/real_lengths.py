"""Steps on word problems with worked answers, beside the same job in TRL's GRPOTrainer.

The first step also touches its memory for the first time, so each step is compared by itself too.
A shared machine's speed changes within minutes, so postrain runs both before and after TRL, and their mean counts.
"""

import json
import tempfile
from statistics import fmean

from benchmarks import occupancy
from benchmarks.harness import NO_CHECKS, baseline, watched
from postrain.nvfp4.cpu import NATIVE_BF16
from postrain.store.run_folder import RunFolder

_STEPS = 2
_EXPERIMENT = "word_problems"


def _underfull_share(output: str) -> float:
    """Returns the share of the sampling time in which under half of a step's sequences were left."""
    steps = [json.loads(line)["calls"] for line in output.splitlines() if line.startswith(occupancy.PREFIX)]
    underfull = sum(seconds for calls in steps for seconds, count in calls if count < calls[0][1] / 2)
    return underfull / sum(seconds for calls in steps for seconds, _ in calls)


def _postrain_steps() -> list[float]:
    """Prints the figures of a run, and returns the seconds of each step."""
    with tempfile.TemporaryDirectory() as run:
        settings = f"+experiment={_EXPERIMENT}", f"run.dir={run}", f"run.steps={_STEPS}", "eval.size=0"
        output, peak = watched(occupancy.__name__, *settings, "cluster.device=cpu", *NO_CHECKS)
        folder = RunFolder(run)
        lines = folder.read_metrics()
        prompts = [fmean(len(sample["prompt_ids"]) for sample in folder.read_samples(line["step"])) for line in lines]
    print(f"postrain: {peak:.2f} GB. The batch is under half full for {_underfull_share(output):.0%} of the sampling.")
    for line, prompt in zip(lines, prompts, strict=True):
        phases = ", ".join(f"{phase} {line[f'time/{phase}']:.1f} s" for phase in ("rollout", "reward", "train", "sync"))
        print(
            f"  Step {line['step']}: {line['time/step']:.1f} s ({phases}). "
            f"{prompt:.0f} + {line['length/mean']:.0f} tokens a sample, {line['length/truncated']:.0%} truncated. It "
            f"samples {line['tokens_per_s/rollout']:.0f} tokens a second, and trains {line['tokens_per_s/train']:.0f}.",
            flush=True,
        )
    return [line["time/step"] for line in lines]


def main() -> None:
    before = _postrain_steps()
    dtype = "bfloat16" if NATIVE_BF16 else "float32"  # whichever is faster here
    trl, trl_peak = baseline("trl", dtype, _STEPS, _EXPERIMENT)
    ours = [fmean(pair) for pair in zip(before, _postrain_steps(), strict=True)]
    print(f"TRL in {dtype}: {trl_peak:.2f} GB.")
    for step, (own, seconds, length) in enumerate(zip(ours, trl["seconds"], trl["lengths"], strict=True), 1):
        print(f"  Step {step}: {seconds:.1f} s, {length:.0f} tokens a completion, {seconds / own:.2f} times as long.")
    print(f"Over all steps, postrain is {sum(trl['seconds']) / sum(ours):.2f} times as fast.")
