"""Ends a Ray node's processes and removes its folder once their owner lets go of this one's input, or dies.

Left to themselves, Ray's agents spend a minute on reporting their daemon's death to its dead head.
"""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def main(folder: str, link: str, *pids: str) -> None:
    """`link` is the short path to TMPDIR, or empty if none was made."""
    family = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            family.append(psutil.Process(int(pid)))  # which is not fooled if the id is used again
    sys.stdin.read()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    if link:
        Path(link).unlink(missing_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
