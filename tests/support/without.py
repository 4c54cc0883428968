"""`python -m tests.support.without vllm,ray MODULE [ARGUMENT ...]` runs a module as if those were not installed."""

import runpy
import sys

if __name__ == "__main__":
    _, packages, module, *arguments = sys.argv
    sys.modules.update(dict.fromkeys(packages.split(",")))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
