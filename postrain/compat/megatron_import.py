"""What importing Megatron-Core does to a process, and how it is kept to the trainer. This module does not import it."""

import io
import sys
from typing import Any

import torch


def hide_unused_libraries() -> None:
    """Makes FlashInfer and flash-linear-attention look absent from this process. Call it before Megatron is imported.

    Megatron imports them wherever they are installed, which takes several seconds. It needs the first only for
    inference, and `delta_net.py` imports the second for the models that use it.
    """
    modules: dict[str, Any] = sys.modules
    for name in ("flashinfer", "fla"):
        modules.setdefault(name, None)


def keep_megatron_out_of_pickled_tensors() -> None:
    """Makes pickled tensors name `load_storage` as their loader. Call it after Megatron is imported.

    Megatron puts a function of its own there. A sampler that got such a tensor would import Megatron to load it, and
    with that Transformer Engine, which changes PyTorch's and NCCL's state.
    """
    torch.storage._load_from_bytes = load_storage


def load_storage(b: bytes) -> Any:
    """Loads a tensor's pickled storage and, like Megatron's loader, refuses any other object."""
    return torch.load(io.BytesIO(b), weights_only=True)
