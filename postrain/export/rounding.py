"""Adds an adapter's change to a matrix and rounds the sum, and measures on the way how much of the change is left.

The results have the bits of PyTorch's `(before + change).bfloat16()`, and of `quantize(before + change)`. Those would
pass over the matrix some thirty times. The kernel keeps each row in the cache, and runs on all cores.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from postrain.cpu_kernels import matrices, merging
from postrain.cpu_kernels.launch import whole_lines
from postrain.cpu_kernels.matrices import fields
from postrain.cpu_kernels.vectors import CACHE_LINE
from postrain.errors import PostrainError
from postrain.nvfp4.codec import BLOCK, Packed, Weight, global_scale_for
from postrain.nvfp4.formats import format_of

_NO_SCALES = (0,) * 9


class Changed:
    """A weight `[out, in]` in any format plus `b @ a`, where `a` is `[rank, in]` and `b` is `[out, rank]`."""

    def __init__(self, weight: Weight, a: Tensor, b: Tensor) -> None:
        self.rows, self.columns = weight.shape
        if (b.shape, a.shape[1]) != ((self.rows, len(a)), self.columns):
            raise ValueError(f"Factors of {tuple(a.shape)} and {tuple(b.shape)} do not fit {tuple(weight.shape)}.")
        a = a.float().contiguous()
        b = b.float().contiguous()
        self._tensors = [a, b]  # which the addresses point into
        self.arguments = (*self._describe(weight), len(a), *fields(a), *fields(b))

    def _describe(self, weight: Weight) -> tuple[float, ...]:
        if isinstance(weight, Packed):
            codes = weight.codes.contiguous()
            scales = weight.block_scales.contiguous()
            self._tensors += codes, scales
            return codes.data_ptr(), matrices.NVFP4, codes.shape[1], scales.data_ptr(), weight.global_scale.item()
        readable = isinstance(weight, Tensor) and weight.dtype == torch.bfloat16
        values = format_of(weight).decode(weight, torch.bfloat16 if readable else torch.float32).contiguous()
        self._tensors.append(values)
        return *fields(values), 1.0


def _fields(tensor: Tensor) -> tuple[int, int, int, int]:
    return tensor.data_ptr(), 8 * tensor.element_size(), tensor.stride(0) * tensor.element_size(), 0


def _run(operation: int, matrix: Changed, out: Tensor, scales: Sequence[float] = _NO_SCALES) -> np.ndarray:
    """Returns the sums of each row. `scales` are the kernel's last arguments."""
    buffer_bytes = whole_lines(4 * matrix.columns) + CACHE_LINE  # so that rows fall into different sets of the cache
    sums = torch.empty(matrix.rows, 3, dtype=torch.float32)
    arguments = [operation, matrix.rows, matrix.columns, buffer_bytes, *matrix.arguments, *_fields(out), *fields(sums)]
    merging.MERGE([*arguments, *scales], merging.scratch_bytes(buffer_bytes), matrix.rows * matrix.columns)
    return sums.numpy()


class Rounding:
    """Rounds changed matrices, and keeps three sums over all of their values."""

    def __init__(self) -> None:
        self.wanted = 0.0  # the change, squared
        self.kept = 0.0  # that change times the one that is written
        self.error = 0.0  # their difference, squared

    def to_bfloat16(self, matrix: Changed) -> Tensor:
        out = torch.empty(matrix.rows, matrix.columns, dtype=torch.bfloat16)
        self._add(_run(merging.TO_BFLOAT16, matrix, out))
        return out

    def to_nvfp4(self, siblings: Sequence[Changed]) -> list[Packed]:
        """Quantizes the matrices, all with one global scale."""
        if (inputs := siblings[0].columns) % BLOCK:
            raise PostrainError(f"A matrix of this model has {inputs} inputs; NVFP4 needs a multiple of {BLOCK}.")
        heights = [matrix.rows for matrix in siblings]
        maxima = torch.empty(sum(heights), inputs // BLOCK, dtype=torch.float32)
        for matrix, own in zip(siblings, maxima.split(heights), strict=True):
            _run(merging.BLOCK_MAXIMA, matrix, own)
        global_scale = global_scale_for(maxima.max())
        packed = []
        for matrix, own in zip(siblings, maxima.split(heights), strict=True):
            codes = torch.empty(matrix.rows, inputs // 2, dtype=torch.uint8)
            block_scales = torch.empty(own.shape, dtype=torch.float8_e4m3fn)
            self._add(
                _run(merging.TO_CODES, matrix, codes, (*fields(own), *_fields(block_scales), global_scale.item()))
            )
            packed.append(Packed(codes, block_scales, global_scale))
        return packed

    def _add(self, by_row: np.ndarray) -> None:
        wanted, kept, error = by_row.sum(axis=0, dtype=np.float64).tolist()
        self.wanted += wanted
        self.kept += kept
        self.error += error
