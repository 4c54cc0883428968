"""The quickstart's start-up and a merged export, beside those of another commit.

    python -m benchmarks.against_commit OLD [NEW]

The commits take turns, so that both meet the same load on the machine. Both export the older commit's run.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.compare_commits import extract

_COMPILE = "import postrain.session, postrain.trainer.trainer, postrain.nvfp4.cpu as cpu; cpu.compile_kernels()"


def _python(source: Path, *arguments: object) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTHONPATH": str(source), "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=source, env=environment, text=True, **output)


def _seconds(process: "subprocess.Popen[str]", until: str | None = None) -> float:
    """Waits for a process that has just begun, and returns when it ended, or when it printed a line that starts so."""
    began = time.perf_counter()
    lines = [(time.perf_counter() - began, line) for line in process.stdout or ()]
    if process.wait():
        sys.exit("".join(line for _, line in lines))
    return next(at for at, line in lines if line.startswith(until)) if until else time.perf_counter() - began


def _start_up(source: Path) -> float:
    """The first step begins when the evaluation before it has been printed."""
    shutil.rmtree(source / "run", ignore_errors=True)
    return _seconds(
        _python(source, "-m", "postrain.run", "+experiment=quickstart", "run.dir=run", "run.steps=1"), "step 0"
    )


def _export(run: Path, options: list[str], source: Path) -> float:
    shutil.rmtree(source / "merged", ignore_errors=True)
    return _seconds(_python(source, "-m", "postrain", "export", run, "merged", "--merge", *options))


def _weights_digest(source: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(source.glob("merged/*.safetensors")):
        digest.update(path.read_bytes())
    return digest.digest()


def _compare(name: str, measure: Callable[[Path], float], sources: list[Path], rounds: int) -> None:
    seconds = defaultdict(list)
    for source in sources * rounds:
        seconds[source].append(measure(source))
    old, new = (min(seconds[source]) for source in sources)
    print(f"{name}: {old:.1f} s before, {new:.1f} s now: {old / new:.2f} times as fast (best of {rounds})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--rounds", type=int, default=2, help="how often each commit is measured; the best counts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sources = [Path(scratch, "old"), Path(scratch, "new")]
        for source, revision in zip(sources, (arguments.old, arguments.new), strict=True):
            source.mkdir()
            extract(revision, source)
            _seconds(_python(source, "-c", _COMPILE))
        _compare("Start-up", _start_up, sources, arguments.rounds)
        for options in (["bf16", "--no-measure"], ["nvfp4", "--no-measure"], ["nvfp4"]):
            measure = partial(_export, sources[0] / "run", options)
            _compare(f"--merge {' '.join(options)}", measure, sources, arguments.rounds)
            print("The weights' bytes", "are the same." if len(set(map(_weights_digest, sources))) == 1 else "differ.")


if __name__ == "__main__":
    main()
