"""The quickstart's step beside the same job in TRL's GRPOTrainer, which adapts attention only."""

import tempfile
from statistics import fmean

from benchmarks.harness import NO_CHECKS, baseline, watched
from postrain.nvfp4.cpu import NATIVE_BF16
from postrain.store.run_folder import RunFolder

_STEPS = 4


def main() -> None:
    dtype = "bfloat16" if NATIVE_BF16 else "float32"  # whichever is faster here
    trl, trl_peak = baseline("trl", dtype, _STEPS)
    theirs = fmean(trl["seconds"][1:])
    print(
        f"Steps 2 to {_STEPS}. TRL in {dtype}: {theirs:.1f} s, {trl_peak:.2f} GB, "
        f"{fmean(trl['lengths'][1:]):.1f} tokens a sample"
    )
    for skip in ("false", "true"):
        with tempfile.TemporaryDirectory() as run:
            settings = f"run.dir={run}", f"run.steps={_STEPS}", "eval.size=0", f"trainer.skip_zero_advantage={skip}"
            _, peak = watched("postrain.run", "+experiment=quickstart", "cluster.device=cpu", *settings, *NO_CHECKS)
            lines = RunFolder(run).read_metrics()[1:]
        mean = {key: fmean(line[key] for line in lines) for key in lines[0]}
        step = mean["time/step"]
        print(
            f"skipping={skip}: {step:.1f} s, {theirs / step:.1f} times as fast; {peak:.2f} GB, {peak / trl_peak:.2f} "
            f"of TRL's; {mean['length/mean']:.1f} tokens a sample, {mean['skipped_share']:.0%} skipped; "
            + ", ".join(f"{phase} {mean[f'time/{phase}'] / step:.1%}" for phase in ("rollout", "train", "sync")),
            flush=True,
        )
