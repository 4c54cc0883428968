"""Ends a private Ray's processes and removes its folder once the driver lets go of this one's input, or dies.

Left to themselves, Ray's agents spend a minute on reporting their daemon's death to its dead head.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, *pids: str) -> None:
    family = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            family.append(psutil.Process(int(pid)))  # which is not fooled if the id is used again
    sys.stdin.read()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
