"""Grouped matrix products on a GPU. Nothing here waits for the device.

With few rows per expert, reading the weights is the cost, and one kernel multiplies from the packed bytes. With many,
a second stream decodes some experts into one half of a reused buffer while the library's GEMM reads the other half.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from postrain.nvfp4.buffers import decode_buffer
from postrain.nvfp4.codec import BLOCK, GPU_BUFFER_VALUES, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import TILE_ROWS, GroupedWeight, MarlinPacked
from postrain.nvfp4.marlin_kernels import marlin_decode_kernel, marlin_fused_kernel
from postrain.nvfp4.outputs import add_columns
from postrain.nvfp4.triton_kernels import decode_kernel, fused_kernel

BLOCKS_PER_PROGRAM = 256
FUSED_MAX_ROWS = 64  # on average, over the experts that have any
FUSED_TILE_ROWS = (16, 32, 64)
FUSED_SIDE = 64


def decode(codes: Tensor, block_scales: Tensor, out: Tensor) -> None:
    """`out` = code * block scale."""
    blocks = block_scales.numel()
    grid = (triton.cdiv(blocks, BLOCKS_PER_PROGRAM),)
    decode_kernel[grid](codes, block_scales.view(torch.uint8), out, blocks, BLOCKS=BLOCKS_PER_PROGRAM)


def _padded_shape(weight: MarlinPacked) -> tuple[int, int]:
    _, blocks, height = weight.scales.shape
    return height, blocks * BLOCK


def decode_experts(weight: Packed | MarlinPacked, experts: slice, out: Tensor) -> None:
    """Writes code * block scale of these experts into `out`, which is `[experts, out, in]`."""
    if isinstance(weight, Packed):
        decode(weight.codes[experts], weight.block_scales[experts], out)
        return
    padded = _padded_shape(weight)
    tensors = weight.words[experts], weight.scales[experts].view(torch.uint8)
    grid = (padded[1] // TILE_ROWS, padded[0] // TILE_ROWS, len(out))
    marlin_decode_kernel[grid](*tensors, out, *weight.shape[1:], *padded, weight.parts)
    if weight.zeroed:
        weight.zeroed.restore(experts, out)


def _global_scales(weight: Packed | MarlinPacked) -> Tensor:
    return weight.global_scale if isinstance(weight, Packed) else weight.multipliers()


def _mean_rows(groups: Groups) -> float:
    return groups.rows / sum(1 for _ in groups.occupied())


def _decodes_first(weight: Packed | MarlinPacked, groups: Groups) -> bool:
    # The blocks that Marlin zeroed can be put back only into decoded matrices.
    return _mean_rows(groups) > FUSED_MAX_ROWS or (isinstance(weight, MarlinPacked) and weight.zeroed is not None)


def _fused(x: Tensor, weight: Packed | MarlinPacked, groups: Groups, out: Tensor, forward: bool) -> None:
    rows = next((size for size in FUSED_TILE_ROWS if size >= 1.5 * _mean_rows(groups)), FUSED_TILE_ROWS[-1])
    tiles = groups.tiles(rows, x.device)
    _, height, width = weight.shape
    if isinstance(weight, MarlinPacked):
        padded = _padded_shape(weight)
        tensors = weight.words, weight.scales.view(torch.uint8), weight.multipliers()
        grid = (padded[0 if forward else 1] // TILE_ROWS, len(tiles))
        marlin_fused_kernel[grid](x, *tensors, tiles, out, height, width, *padded, weight.parts, forward, rows)
        return
    tensors = weight.codes, weight.block_scales.view(torch.uint8), weight.global_scale
    grid = (triton.cdiv(out.shape[1], FUSED_SIDE), len(tiles))
    fused_kernel[grid](x, *tensors, tiles, out, height, width, forward, rows, FUSED_SIDE)


@cache
def _decoding_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(priority=-1)  # or its work would queue behind the whole GEMM


def _decoded(weight: Packed | MarlinPacked, groups: Groups, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each run of experts that has rows, with its matrices. The next is decoded while the caller multiplies."""
    count, height, width = weight.shape
    step = min(count, max(1, GPU_BUFFER_VALUES // (2 * height * width)))
    runs = [slice(first, min(first + step, count)) for first in range(0, count, step)]
    runs = [run for run in runs if groups.bounds[run.start] < groups.bounds[run.stop]]
    halves = decode_buffer(min(2, len(runs)) * step * height * width, x.dtype, x.device).view(-1, step, height, width)
    matrices = [halves[i % 2, : run.stop - run.start] for i, run in enumerate(runs)]
    streams = torch.get_device_module(x.device)
    main = streams.current_stream()
    side = _decoding_stream(x.device)
    decode_experts(weight, runs[0], matrices[0])
    for i, run in enumerate(runs[1:]):
        side.wait_stream(main)  # for the GEMM that read the half that is about to be overwritten
        with streams.stream(side):
            decode_experts(weight, run, matrices[i + 1])
        yield runs[i], matrices[i]
        main.wait_stream(side)
    yield runs[-1], matrices[-1]


def _library(x: Tensor, matrices: Tensor, ends: Tensor, out_dtype: torch.dtype, forward: bool) -> Tensor:
    matrices = matrices.mT if forward else matrices
    if len(matrices) > 1:
        return F.grouped_mm(x, matrices, offs=ends)
    return x @ matrices[0] if out_dtype == x.dtype else torch.mm(x, matrices[0], out_dtype=out_dtype)


def _decoded_products(
    x: Tensor, weight: Packed | MarlinPacked, groups: Groups, out_dtype: torch.dtype, forward: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each run of experts' rows, their product, and the global scales `[rows, 1]` that it still lacks."""
    ends = groups.ends(x.device)
    scales = _global_scales(weight).repeat_interleave(ends.diff(prepend=ends.new_zeros(1)), output_size=len(x))
    for run, matrices in _decoded(weight, groups, x):
        rows = slice(groups.bounds[run.start], groups.bounds[run.stop])
        yield rows, _library(x[rows], matrices, ends[run] - rows.start, out_dtype, forward), scales[rows, None]


def _multiply(x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype, forward: bool) -> Tensor:
    if isinstance(weight, Tensor) and len(x):
        return _library(x, weight, groups.ends(x.device), out_dtype, forward).to(out_dtype)
    out = x.new_empty(len(x), weight.shape[1 if forward else 2], dtype=out_dtype)
    if isinstance(weight, Tensor) or not len(x):
        return out
    if _decodes_first(weight, groups):
        for rows, product, scales in _decoded_products(x, weight, groups, out_dtype, forward):
            torch.mul(product, scales, out=out[rows])
    else:
        _fused(x, weight, groups, out, forward)
    return out


def _add_product(outs: Sequence[Tensor], x: Tensor, weight: GroupedWeight, groups: Groups, forward: bool) -> None:
    """Adds within the pass that applies the global scales, or within a plain matrix's GEMM, where there is one."""
    if not len(x):
        return
    widths = [out.shape[1] for out in outs]
    if isinstance(weight, Tensor) and len(weight) == len(outs) == 1:
        outs[0].addmm_(x, weight[0].T if forward else weight[0])
    elif not isinstance(weight, Tensor) and _decodes_first(weight, groups):
        for rows, product, scales in _decoded_products(x, weight, groups, x.dtype, forward):
            for out, part in zip(outs, product.split(widths, 1), strict=True):
                out[rows].addcmul_(part, scales)
    else:
        add_columns(outs, _multiply(x, weight, groups, x.dtype, forward))


def matmul(x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`x @ W.T` for each group."""
    return _multiply(x.contiguous(), weight, groups, out_dtype, forward=True)


def input_grad(grad: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`grad @ W` for each group."""
    return _multiply(grad.to(out_dtype).contiguous(), weight, groups, out_dtype, forward=False)


def fuses_adapters(_x: Tensor, _weight: object) -> bool:
    """Says that no kernel here multiplies by a weight and its adapter at once."""
    return False


def add_matmul(outs: Sequence[Tensor], x: Tensor, weight: GroupedWeight, groups: Groups) -> None:
    """Adds `x @ W.T` for each group to `outs`, which lie side by side."""
    _add_product(outs, x.contiguous(), weight, groups, forward=True)


def add_input_grad(out: Tensor, grad: Tensor, weight: GroupedWeight, groups: Groups) -> None:
    """Adds `grad @ W` for each group to `out`."""
    _add_product([out], grad.contiguous(), weight, groups, forward=False)


def weight_grad(grad: Tensor, x: Tensor, groups: Groups) -> Tensor:
    """`grad.T @ x` for each group, in float32."""
    if len(groups) == 1 or len(x) == 0:
        return (grad.T @ x).float().expand(len(groups), -1, -1)
    ends = groups.ends(x.device)
    products = F.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)
    # An empty group's result must not depend on whether the library wrote to it.
    return products.float().masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
