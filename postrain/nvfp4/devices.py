"""Chooses the kernels for a device."""

from functools import cache
from types import ModuleType

import torch


@cache
def backend(device: torch.device) -> ModuleType:
    """Returns the module of products for this device: `cpu.py` or `gpu.py`."""
    # Imported on use: a GPU machine needs no numba, and a CPU no Triton.
    if device.type == "cpu":
        from postrain.nvfp4 import cpu

        return cpu
    from postrain.nvfp4 import gpu

    return gpu
