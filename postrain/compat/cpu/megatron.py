"""Lets Megatron-Core run where there is no CUDA device."""

from typing import Any

import torch
from torch import Tensor


class _Stream:
    """Stands in for a CUDA stream. On a CPU all work is already in order, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record_event(self) -> "_Stream":
        return self

    def wait_stream(self, other: "_Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


class _TorchWithoutCuda:
    """Stands in for `torch` in a module that writes `device="cuda"`.

    Wrapping torch's factories for the whole process would break transformers, which wraps them too.
    """

    def __getattr__(self, name: str) -> Any:
        original = getattr(torch, name)
        if name not in ("zeros", "ones", "tensor"):
            return original
        return lambda *args, **kwargs: original(*args, **(kwargs | {"device": "cpu"}))


def _already_on_host(tensor: Tensor | None, as_numpy: bool = False, **_: Any) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor


def _rotary_table(self: Any, length: int, offset: int, packed: bool, cp_group: Any) -> Any:
    return self._get_emb_and_scale(length, offset)


def install(device: torch.device) -> None:
    """Patches this process for good, so that what Megatron asks of the current CUDA device goes to `device`.

    That is the CPU, or the meta device for building a model without its memory.
    """
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer.moe import token_dispatcher

    replacements: dict[str, Any] = {
        "current_device": lambda: device,
        "Stream": _Stream,
        "current_stream": _Stream,
        "synchronize": lambda *args: None,
        "is_current_stream_capturing": lambda: False,
    }
    vars(torch.cuda).update(replacements)
    for module in (torch.cuda, torch.cuda.random):  # recomputation saves and restores this state
        vars(module)["get_rng_state"] = lambda *args, **kwargs: torch.get_rng_state()
    torch._dynamo.config.disable = True  # Megatron's fused helpers would need a C++ compiler
    schedules.torch = _TorchWithoutCuda()
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_host  # the original converts only tensors from a GPU
    RotaryEmbedding._get_cached_emb = _rotary_table  # the original's cache key names a CUDA device
    if device.type == "cpu":
        from postrain.compat.cpu import megatron_routing

        megatron_routing.install()
