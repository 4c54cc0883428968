"""The stages of bringing up the engines, which `python -m postrain doctor` reports one by one."""

from enum import Enum


class Stage(Enum):
    """In the order in which they run. `launched` reports those from `RAY` to `SERVING`."""

    LIBRARIES = "libraries"
    GPUS = "GPUs"
    JOB = "model and data"
    RAY = "Ray"
    PLACEMENT = "placement"
    VERSIONS = "versions"
    KERNELS = "kernel files"
    PLAN = "memory plan"
    WEIGHTS = "weight files"
    ENGINES = "engines"
    IMPORTS = "sampler imports"
    AUDIT = "memory audit"
    LONGEST_STEP = "longest step"
    SERVING = "serving"
    SHUTDOWN = "shutdown"
