"""Grouped matrix products on a CPU.

They go through one kernel that decodes as it multiplies, with float32 sums. Where the processor has AMX,
experts with many rows are instead decoded a tile at a time, for the library's GEMM.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from postrain.cpu_kernels import attention, gemm, routing, row_kernel, rowwise
from postrain.cpu_kernels.gemm import NO_STACK, StackFields, Term
from postrain.cpu_kernels.matrices import with_contiguous_rows
from postrain.cpu_kernels.vectors import PAIRS
from postrain.nvfp4.buffers import decode_buffer
from postrain.nvfp4.codec import CPU_TILE_VALUES, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import EngineWeight, GroupedWeight
from postrain.nvfp4.outputs import add_columns

Factors = tuple[Tensor, Tensor]

NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()
USE_LIBRARY = NATIVE_BF16 and not PAIRS
# Smaller products, such as an adapter's, are not worth a call each.
_LIBRARY_MIN_ROWS = 13
_LIBRARY_MIN_SIDE = 65
_CPU = torch.device("cpu")


def _for_kernel(weight: EngineWeight) -> Packed | Tensor:
    """Returns the weight as the kernel reads it, which is nearly always as it is."""
    if isinstance(weight, Tensor):
        return with_contiguous_rows(weight)
    if not isinstance(weight, Packed):
        raise TypeError("Only a GPU multiplies by weights in Marlin's layout. On a CPU, use the checkpoint's layout.")
    return Packed(weight.codes.contiguous(), weight.block_scales.contiguous(), weight.global_scale.float().contiguous())


def _stack(weight: Packed | Tensor) -> StackFields:
    if isinstance(weight, Tensor):
        return gemm.plain_stack(weight)
    return gemm.packed_stack(weight.codes, weight.block_scales, weight.global_scale)


def decode(codes: Tensor, block_scales: Tensor, out: Tensor) -> None:
    """`out` = code * block scale."""
    rowwise.decode(codes.contiguous(), block_scales.contiguous(), out)


def _tiles(weight: Packed | Tensor, expert: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields stretches of one expert's rows in bfloat16, without the global scale. Each is valid until the next."""
    _, height, width = weight.shape
    if isinstance(weight, Tensor):
        yield slice(0, height), weight[expert]
        return
    step = max(1, CPU_TILE_VALUES // width)
    for start in range(0, height, step):
        rows = slice(start, min(start + step, height))
        tile = decode_buffer((rows.stop - start) * width, torch.bfloat16, _CPU).view(-1, width)
        decode(weight.codes[expert, rows], weight.block_scales[expert, rows], tile)
        yield rows, tile


def _library_product(forward: bool, x: Tensor, weight: Packed | Tensor, expert: int, out: Tensor) -> None:
    scale = weight.global_scale[expert] if isinstance(weight, Packed) else 1
    if forward:
        for rows, tile in _tiles(weight, expert):
            torch.mul(x @ tile.T, scale, out=out[:, rows])
        return
    total = torch.zeros(out.shape, dtype=torch.float32)
    for rows, tile in _tiles(weight, expert):
        total += x[:, rows] @ tile
    torch.mul(total, scale, out=out)


def _prefers_library(x: Tensor, weight: EngineWeight) -> bool:
    return USE_LIBRARY and x.dtype == torch.bfloat16 and min(weight.shape[-2:]) >= _LIBRARY_MIN_SIDE


def _product(forward: bool, x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    matrices = _for_kernel(weight)
    x = with_contiguous_rows(x)
    out = x.new_empty(x.shape[0], matrices.shape[1 if forward else 2], dtype=out_dtype)
    terms = [Term(x, out, _stack(matrices))]
    if not (_prefers_library(x, matrices) and out_dtype == x.dtype):
        gemm.multiply(terms, groups.bounds_tensor, forward)
        return out
    for expert, rows in groups.occupied():
        if rows.stop - rows.start >= _LIBRARY_MIN_ROWS:
            _library_product(forward, x[rows], matrices, expert, out[rows])
        else:  # the groups before it are empty
            gemm.multiply(terms, torch.tensor([rows.start] * (expert + 1) + [rows.stop]), forward)
    return out


def matmul(x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`x @ W.T` for each group."""
    return _product(True, x, weight, groups, out_dtype)


def input_grad(grad: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`grad @ W` for each group. As on a GPU, `grad` is first rounded to the result's type."""
    return _product(False, grad.to(out_dtype), weight, groups, out_dtype)


def add_matmul(outs: Sequence[Tensor], x: Tensor, weight: GroupedWeight, groups: Groups) -> None:
    """Adds `x @ W.T` for each group to `outs`, which lie side by side."""
    add_columns(outs, matmul(x, weight, groups, x.dtype))


def add_input_grad(out: Tensor, grad: Tensor, weight: GroupedWeight, groups: Groups) -> None:
    """Adds `grad @ W` for each group to `out`."""
    out.add_(input_grad(grad, weight, groups, out.dtype))


def weight_grad(grad: Tensor, x: Tensor, groups: Groups) -> Tensor:
    """`grad.T @ x` for each group, in float32."""
    if grad.shape[1] > x.shape[1]:  # only the narrower one is transposed
        return weight_grad(x, grad, groups).mT
    return gemm.weight_grad(grad, with_contiguous_rows(x), groups.bounds_tensor)


def fuses_adapters(x: Tensor, weight: EngineWeight) -> bool:
    """Says whether the adapted products below serve this weight."""
    return isinstance(weight, Packed | Tensor) and not _prefers_library(x, weight)


def _stacks_of_siblings(weight: Packed | Tensor, heights: Sequence[int]) -> Iterator[StackFields]:
    stack = _stack(weight)
    for height in heights:
        yield stack
        stack = gemm.from_row(stack, height)


def _adapter(x: Tensor, out: Tensor, pair: Factors, groups: Groups, forward: bool) -> tuple[Any, Any, int]:
    """Returns the factor that `x` meets first, the other one, and the rank. The kernel relies on this check of them."""
    a, b = pair
    a_count, rank, width = a.shape
    b_count, height, b_rank = b.shape
    sides = (x.shape[1], out.shape[1]) if forward else (out.shape[1], x.shape[1])
    if (width, height, b_rank) != (*sides, rank) or {a_count, b_count} - {1, len(groups)}:
        raise ValueError(f"An adapter of {tuple(a.shape)} and {tuple(b.shape)} does not fit {len(groups)} of {sides}.")
    first, second = pair if forward else (b, a)
    return gemm.plain_stack(first), gemm.plain_stack(second), rank


def _multiply_siblings(
    siblings: Iterable[tuple[Tensor, Tensor, StackFields]],
    adapters: Sequence[Factors | None],
    groups: Groups,
    scale: float,
    inner: Tensor | None,
    forward: bool,
) -> None:
    """`siblings` has each one's input, output and weight. Those with an adapter get equal shares of `inner`."""
    inners = iter(() if inner is None else inner.chunk(sum(pair is not None for pair in adapters), 1))
    terms = [
        Term(x, out, stack, *_adapter(x, out, pair, groups, forward), next(inners, None))
        if pair
        else Term(x, out, stack)
        for (x, out, stack), pair in zip(siblings, adapters, strict=True)
    ]
    gemm.multiply(terms, groups.bounds_tensor, forward, scale)


def adapted_matmul(
    outs: Sequence[Tensor],
    x: Tensor,
    weight: EngineWeight | None,
    adapters: Sequence[Factors | None],
    groups: Groups,
    scale: float = 1.0,
    inner: Tensor | None = None,
) -> None:
    """Sets each sibling's `out` to `x @ (W + scale * B @ A).T`. Without a weight, it adds the adapter's part to it.

    `inner` gets `scale * x @ A.T` of the siblings that have an adapter, side by side.
    """
    x = with_contiguous_rows(x)
    matrices = None if weight is None else _for_kernel(weight)
    heights = [out.shape[1] for out in outs]
    stacks = repeat(NO_STACK) if matrices is None else _stacks_of_siblings(matrices, heights)
    _multiply_siblings(zip(repeat(x), outs, stacks), adapters, groups, scale, inner, forward=True)


class AdaptedProduct:
    """`adapted_matmul` with one weight and its adapters, which are described to the kernel only once.

    It keeps their addresses. Their values may change, but they must stay where they are.
    """

    def __init__(self, weight: EngineWeight | None, adapters: Sequence[Factors], groups: Groups) -> None:
        matrices = None if weight is None else _for_kernel(weight)
        a, _ = adapters[0]
        x = a.new_empty(0, a.shape[2])
        outs = [b.new_empty(0, b.shape[1]) for _, b in adapters]
        heights = [out.shape[1] for out in outs]
        if matrices is not None and tuple(matrices.shape) != (len(groups), sum(heights), x.shape[1]):
            raise ValueError(f"Adapters of {heights} by {x.shape[1]} do not fit a weight of {tuple(matrices.shape)}.")
        stacks = repeat(NO_STACK) if matrices is None else _stacks_of_siblings(matrices, heights)
        siblings = zip(outs, stacks, adapters, strict=False)
        terms = [Term(x, out, stack, *_adapter(x, out, pair, groups, True)) for out, stack, pair in siblings]
        self._product = gemm.Repeated(terms)
        self._groups = len(groups)
        self._tensors = matrices, adapters  # which the addresses point into

    def __call__(self, x: Tensor, groups: Groups, out: Tensor | None = None) -> Tensor:
        """Returns the siblings' results side by side. Without a weight, it adds the adapters' part to `out`."""
        product = self._product
        rows = groups.rows
        out = x.new_empty(rows, product.columns) if out is None else out
        if (len(groups), x.shape, out.shape) != (self._groups, (rows, product.depth), (rows, product.columns)):
            raise ValueError(f"Cannot multiply {tuple(x.shape)}, cut at {groups.bounds}, into {tuple(out.shape)}.")
        product(with_contiguous_rows(x), out, groups.bounds_tensor)
        return out


def adapted_input_grad(
    grads: Sequence[Tensor],
    weight: EngineWeight,
    adapters: Sequence[Factors | None],
    groups: Groups,
    scale: float,
    inner: Tensor,
) -> Tensor:
    """Returns the sum of each sibling's `grad @ (W + scale * B @ A)`. `inner` gets `scale * grad @ B`, as above."""
    grads = [with_contiguous_rows(grad) for grad in grads]
    matrices = _for_kernel(weight)
    out = inner.new_empty(len(inner), matrices.shape[2])
    stacks = _stacks_of_siblings(matrices, [grad.shape[1] for grad in grads])
    _multiply_siblings(zip(grads, repeat(out), stacks), adapters, groups, scale, inner, forward=False)
    return out


def compile_kernels() -> None:
    """Fills numba's cache on disk, which the first run would otherwise wait for."""
    products = gemm.MULTIPLY, gemm.WEIGHT_GRAD
    for kernel in (*products, row_kernel.ROWWISE, routing.SORT, attention.FORWARD, attention.BACKWARD):
        kernel.compile()
