"""Trains Granite on one task in three ways, with three seeds each. The same command resumes.

    python -m benchmarks.learning [--dir FOLDER] [--arms ARM ...] [--seeds SEED ...] [--set key=value ...]

The task and the settings were chosen with seed 100.
"""

import argparse
from pathlib import Path

from benchmarks.learning.arms import ARMS, configure, train, write_task
from benchmarks.learning.results import plot, read_curves, table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("runs/learning"))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="overrides for every arm")
    arguments = parser.parse_args()
    root = arguments.dir.absolute()
    write_task(root)
    train(root, arguments.arms, arguments.seeds, arguments.set)
    curves = {
        arm: [read_curves(arm, configure(root, arm, seed, arguments.set)) for seed in arguments.seeds]
        for arm in arguments.arms
    }
    plot(curves, root / "learning.png")
    print(*table(curves), f"The plot is {root / 'learning.png'}", sep="\n")
