"""Grouped matrix products on a CPU.

They go through one kernel that decodes as it multiplies, with float32 sums. Where the processor has AMX,
experts with many rows are instead decoded a tile at a time, for the library's GEMM.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numba
import torch
from torch import Tensor

from postrain.nvfp4 import cpu_kernels
from postrain.nvfp4.buffers import decode_buffer
from postrain.nvfp4.codec import CPU_TILE_VALUES, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import GroupedWeight, MarlinPacked
from postrain.nvfp4.outputs import add_columns

NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()
USE_LIBRARY = NATIVE_BF16 and not cpu_kernels.PAIRS
# Smaller products, such as an adapter's, are not worth a call each.
_LIBRARY_MIN_ROWS = 13
_LIBRARY_MIN_SIDE = 65
_CPU = torch.device("cpu")
_ONE = torch.ones(1, dtype=torch.float32, device="cpu")
_BITS = {torch.float32: cpu_kernels.FLOAT32, torch.bfloat16: cpu_kernels.BFLOAT16, torch.uint8: cpu_kernels.NVFP4}


@lru_cache(maxsize=1)
def _use_threads(threads: int) -> int:
    """Gives numba as many threads as PyTorch has, and undoes what its start-up does to the OpenMP pool they share."""
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    # numba allows nested teams. MKL then starts new threads for every product inside attention, 30 times slower.
    ctypes.CDLL(None).omp_set_max_active_levels(1)
    return threads


def share_threads_with_numba() -> int:
    """Makes numba's kernels run on PyTorch's threads, and returns how many those are."""
    return _use_threads(torch.get_num_threads())


def _workspace() -> tuple[int, int]:
    """Returns the address of the kernels' scratch memory, and their number of threads."""
    threads = share_threads_with_numba()
    return decode_buffer(threads * cpu_kernels.SCRATCH_BYTES, torch.uint8, _CPU).data_ptr(), threads


def _in_words(tensor: Tensor) -> Tensor:
    """Returns the tensor with rows of whole 32-bit words, which is what the kernel moves."""
    return (tensor.float() if tensor.shape[-1] % 2 else tensor).contiguous()


def _matrix(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), _BITS[tensor.dtype], tensor.shape[-1] * tensor.element_size()


def _multiply(mode: int, x: Tensor, weight: Packed | Tensor, spans: Tensor, out: Tensor) -> None:
    x = _in_words(x)
    scales = _ONE
    factors = _ONE
    if isinstance(weight, Packed):
        values = weight.codes.contiguous()
        scales = weight.block_scales.contiguous()
        factors = weight.global_scale.float().contiguous()
    else:
        values = _in_words(weight)
    matrices = _matrix(x), (*_matrix(values), scales.data_ptr()), (*_matrix(out), factors.data_ptr())
    cpu_kernels.multiply(mode, *matrices, (len(x), out.shape[-1], x.shape[1]), spans.numpy(), *_workspace())


def decode(codes: Tensor, block_scales: Tensor, out: Tensor) -> None:
    """`out` = code * block scale."""
    codes = codes.contiguous()
    scales = block_scales.contiguous()
    address, bits, _ = _matrix(out.view(-1))
    sources = codes.data_ptr(), scales.data_ptr(), scales.numel()
    cpu_kernels.decode(*sources, address, bits, _ONE.data_ptr(), *_workspace())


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


def _library_product(mode: int, x: Tensor, weight: Packed | Tensor, expert: int, out: Tensor) -> None:
    scale = weight.global_scale[expert] if isinstance(weight, Packed) else 1
    if mode == cpu_kernels.FORWARD:
        for rows, tile in _tiles(weight, expert):
            torch.mul(x @ tile.T, scale, out=out[:, rows])
        return
    total = torch.zeros(out.shape, dtype=torch.float32)
    for rows, tile in _tiles(weight, expert):
        total += x[:, rows] @ tile
    torch.mul(total, scale, out=out)


def _product(mode: int, x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    if isinstance(weight, MarlinPacked):
        raise TypeError("Only a GPU multiplies by weights in Marlin's layout. On a CPU, use the checkpoint's layout.")
    columns = weight.shape[1 if mode == cpu_kernels.FORWARD else 2]
    spans = groups.spans
    out = torch.empty(len(x), columns, dtype=torch.float32 if columns % 2 else out_dtype)
    if USE_LIBRARY and x.dtype == out_dtype == torch.bfloat16 and min(weight.shape[1:]) >= _LIBRARY_MIN_SIDE:
        spans = spans.clone()
        for expert, rows in groups.occupied():
            if rows.stop - rows.start >= _LIBRARY_MIN_ROWS:
                _library_product(mode, x[rows], weight, expert, out[rows])
                spans[expert] = 0
    _multiply(mode, x, weight, spans, out)
    return out.to(out_dtype)


def matmul(x: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`x @ W.T` for each group."""
    return _product(cpu_kernels.FORWARD, x, weight, groups, out_dtype)


def input_grad(grad: Tensor, weight: GroupedWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`grad @ W` for each group."""
    return _product(cpu_kernels.INPUT_GRAD, grad, weight, groups, out_dtype)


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
    out = torch.empty(len(groups), grad.shape[1], x.shape[1], dtype=torch.float32)
    _multiply(cpu_kernels.WEIGHT_GRAD, grad.T.float(), x, groups.spans, out)
    return out


def compile_kernels() -> None:
    """Fills numba's cache on disk, which the first run would otherwise wait for."""
    weight = Packed(torch.zeros(1, 1, 8, dtype=torch.uint8), torch.ones(1, 1, 1).to(torch.float8_e4m3fn), _ONE)
    matmul(torch.ones(1, 16), weight, Groups([1]), torch.float32)
    decode(weight.codes, weight.block_scales, torch.empty(16))
