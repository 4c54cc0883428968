"""Adapts Megatron-Core and vLLM to a CPU, so that a run there makes the same calls as one on GPUs.

vLLM finds postrain's CPU platform through an entry point in pyproject.toml. Every vLLM process in the environment
imports this module for that, so it stays light.
"""

import os
from importlib.metadata import entry_points

from postrain.errors import PostrainError

VLLM_SWITCH = "POSTRAIN_VLLM_CPU"


def enable_vllm_platform() -> None:
    """Selects postrain's CPU platform for this process and its children. Call it before vLLM is imported."""
    _require_entry_point()
    os.environ.update(
        {
            VLLM_SWITCH: "1",
            "CUDA_VISIBLE_DEVICES": "-1",  # with "", which Ray may set, vLLM keeps Triton on and crashes
            "TORCHDYNAMO_DISABLE": "1",  # vLLM's few compiled helpers would need a C++ compiler
        }
    )


def vllm_platform() -> str | None:
    """Returns the platform's class to vLLM if it is enabled. Other programs that use vLLM get None, and its own."""
    return "postrain.compat.cpu.vllm.platform.TorchCpuPlatform" if os.environ.get(VLLM_SWITCH) == "1" else None


def _require_entry_point() -> None:
    """Raises unless vLLM will call `vllm_platform`. An editable install keeps its old entry points after a pull."""
    if not entry_points(group="vllm.platform_plugins", value=f"{__name__}:{vllm_platform.__name__}"):
        raise PostrainError(
            "postrain's installation does not match its source, so vLLM cannot find its CPU platform. "
            "Reinstall it: run `make install` or `pip install -e .` in postrain's folder."
        )
