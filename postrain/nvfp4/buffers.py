"""The reused buffers that weights are decoded into."""

import torch
from torch import Tensor

_buffers: dict[tuple[torch.dtype, torch.device], Tensor] = {}


def decode_buffer(values: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a flat scratch tensor, which is valid until the next call for that type and device."""
    key = dtype, device
    if key not in _buffers or len(_buffers[key]) < values:
        _buffers.pop(key, None)
        with torch.inference_mode(False):
            _buffers[key] = torch.empty(values, dtype=dtype, device=device)
    return _buffers[key][:values]


def decode_buffers() -> list[Tensor]:
    return list(_buffers.values())


def free_decode_buffers() -> None:
    _buffers.clear()
