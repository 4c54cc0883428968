"""A merged export of the quickstart's Granite, from the command to its end."""

import shutil
import tempfile
import time
from itertools import product
from pathlib import Path

from benchmarks.harness import NO_CHECKS, watched


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        out = Path(scratch, "out")
        watched("postrain.run", "+experiment=quickstart", f"run.dir={run}", "run.steps=1", "eval.size=0", *NO_CHECKS)
        for options, form in product((["--no-measure"], []), ("bf16", "nvfp4")):
            began = time.perf_counter()
            _, peak = watched("postrain", "export", run, out, "--merge", form, *options)
            print(f"{' '.join([form, *options])}: {time.perf_counter() - began:.1f} s, {peak:.2f} GB", flush=True)
            shutil.rmtree(out)
