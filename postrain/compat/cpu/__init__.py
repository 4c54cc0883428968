"""All that adapts Megatron-Core and vLLM to a CPU."""

import os

VLLM_SWITCH = "POSTRAIN_VLLM_CPU"


def enable_vllm_platform() -> None:
    """Selects our platform for this process and its children. Call it before vLLM is imported."""
    os.environ.update(
        {
            VLLM_SWITCH: "1",
            "CUDA_VISIBLE_DEVICES": "-1",  # with "", which Ray may set, vLLM keeps Triton on and crashes
            "TORCHDYNAMO_DISABLE": "1",  # vLLM's few compiled helpers would need a C++ compiler
        }
    )


def vllm_platform() -> str | None:
    """The entry point that every vLLM process in this environment calls. It leaves other programs' alone."""
    return "postrain.compat.cpu.vllm.platform.Platform" if os.environ.get(VLLM_SWITCH) == "1" else None
