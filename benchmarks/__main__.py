"""Measures speed and memory, each beside its baseline.

python -m benchmarks [NAME ...]
"""

import argparse
import importlib

NAMES = (
    "expert_layer",
    "step",
    "real_lengths",
    "carry_over",
    "sampling",
    "sync",
    "scaling",
    "packing",
    "bookkeeping",
    "waiting",
    "export",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", choices=NAMES, help=f"of {', '.join(NAMES)}; all by default"
    )
    for name in parser.parse_args().names or NAMES:
        importlib.import_module(f"benchmarks.{name}").main()
