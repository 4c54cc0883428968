"""What importing Megatron-Core does to a process, and how it is kept to the trainer. This module does not import it."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from postrain.compat.patching import patched
from postrain.support.importing import hidden_modules

_IMPORTED_BY_EVERY_CONFIG = "megatron.core.models.gpt.experimental_attention_variant_module_specs"


def hide_unused_libraries() -> None:
    """Makes FlashInfer and flash-linear-attention look absent from this process. Call it before Megatron is imported.

    Megatron imports them wherever they are installed, which takes several seconds. It needs the first only for
    inference, and `delta_net.py` imports the second for the models that use it.
    """
    modules: dict[str, Any] = sys.modules
    for name in ("flashinfer", "fla"):
        modules.setdefault(name, None)


@contextmanager
def importing_for_a_cpu() -> Iterator[None]:
    """Keeps Megatron from loading PyTorch's compiler and wandb, for a block that imports it. That saves two seconds.

    Its fused helpers are never compiled on a CPU, and only the driver logs. Megatron imports some of those helpers only
    when a config is made, so that is done ahead here.
    """
    with patched(torch, "compile", _uncompiled), hidden_modules(["wandb"]):
        yield
        import_module(_IMPORTED_BY_EVERY_CONFIG)


def _uncompiled(function: Any = None, **_options: Any) -> Any:
    return _uncompiled if function is None else function


def keep_megatron_out_of_pickled_tensors() -> None:
    """Makes pickled tensors name `load_storage` as their loader. Call it after Megatron is imported.

    Megatron puts a function of its own there. A sampler that got such a tensor would import Megatron to load it, and
    with that Transformer Engine, which changes PyTorch's and NCCL's state.
    """
    torch.storage._load_from_bytes = load_storage


def load_storage(b: bytes) -> Any:
    """Loads a tensor's pickled storage and, like Megatron's loader, refuses any other object."""
    return torch.load(io.BytesIO(b), weights_only=True)
