"""Products with one FP8 matrix on any device, with the functions that `cpu.py` and `gpu.py` have for the others.

A stretch of rows at a time is widened into the decode buffer, which is exact, and multiplied as a plain matrix. The
rows' scales are applied to the activations, so no weight is ever rounded.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from postrain.nvfp4.buffers import decode_buffer
from postrain.nvfp4.codec import CPU_TILE_VALUES, HEAD_STRETCH_VALUES, Fp8
from postrain.nvfp4.devices import backend
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.outputs import add_columns


def _widened(weight: Fp8, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields stretches of rows as `[1, rows, in]`, without their scales. Each is valid until the next."""
    (values,) = weight.values
    height, width = values.shape
    step = max(1, (CPU_TILE_VALUES if values.is_cpu else HEAD_STRETCH_VALUES) // width)
    for start in range(0, height, step):
        part = values[start : start + step]
        tile = decode_buffer(part.numel(), dtype, values.device).view(1, *part.shape)
        yield slice(start, start + step), tile.copy_(part)


def matmul(x: Tensor, weight: Fp8, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`x @ W.T`."""
    out = x.new_empty(len(x), weight.shape[1], dtype=out_dtype)
    for rows, tile in _widened(weight, x.dtype):
        torch.mul(backend(x.device).matmul(x, tile, groups, out_dtype), weight.row_scales[:, rows], out=out[:, rows])
    return out


def input_grad(grad: Tensor, weight: Fp8, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`grad @ W`."""
    total = grad.new_zeros(len(grad), weight.shape[2], dtype=torch.float32)
    for rows, tile in _widened(weight, out_dtype):
        scaled = grad[:, rows].to(out_dtype, copy=True).mul_(weight.row_scales[:, rows])
        total += backend(grad.device).input_grad(scaled, tile, groups, out_dtype)
    return total.to(out_dtype)


def add_matmul(outs: Sequence[Tensor], x: Tensor, weight: Fp8, groups: Groups) -> None:
    """Adds `x @ W.T` to `outs`, which lie side by side."""
    add_columns(outs, matmul(x, weight, groups, x.dtype))


def add_input_grad(out: Tensor, grad: Tensor, weight: Fp8, groups: Groups) -> None:
    """Adds `grad @ W` to `out`."""
    out.add_(input_grad(grad, weight, groups, out.dtype))
