"""Adds a change to a matrix and rounds the sum, on all cores, and measures on the way how much of the change is left.

The results have the bits of PyTorch's `(before + change).bfloat16()`, and of `quantize(before + change)`. Those would
pass over the matrix some thirty times. All matrices are float32 `[out, in]`.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from postrain.errors import PostrainError
from postrain.nvfp4.codec import BLOCK, Packed, block_scales_for, global_scale_for

_F32 = np.float32
_NAN = 0x7FC00000


def _share_threads_with_numba() -> None:
    """Gives numba as many threads as PyTorch has, and undoes what its start-up does to the OpenMP pool they share."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(threads)
    # numba allows nested teams. MKL then starts new threads for every product inside attention, 30 times slower.
    ctypes.CDLL(None).omp_set_max_active_levels(1)


class Rounding:
    """Rounds changed matrices, and keeps three sums over all of their values."""

    def __init__(self) -> None:
        _share_threads_with_numba()
        self.wanted = 0.0  # the change, squared
        self.kept = 0.0  # that change times the one that is written
        self.error = 0.0  # their difference, squared

    def to_bfloat16(self, before: Tensor, change: Tensor) -> Tensor:
        out = torch.empty(before.shape, dtype=torch.uint16)
        self._add(_to_bfloat16(before.numpy(), change.numpy(), out.numpy()))
        return out.view(torch.bfloat16)

    def to_nvfp4(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Packed]:
        """Quantizes each `(before, change)`, all with one global scale."""
        if (inputs := pairs[0][0].shape[1]) % BLOCK:
            raise PostrainError(f"A matrix of this model has {inputs} inputs; NVFP4 needs a multiple of {BLOCK}.")
        maxima = [torch.from_numpy(_block_maxima(before.numpy(), change.numpy())) for before, change in pairs]
        global_scale = global_scale_for(*maxima)
        packed = []
        for (before, change), own in zip(pairs, maxima, strict=True):
            block_scales = block_scales_for(own, global_scale)
            codes = torch.empty(len(before), before.shape[1] // 2, dtype=torch.uint8)
            scales = block_scales.float().numpy(), _F32(global_scale.item())
            self._add(_to_codes(before.numpy(), change.numpy(), *scales, codes.numpy()))
            packed.append(Packed(codes, block_scales, global_scale))
        return packed

    def _add(self, by_row: np.ndarray) -> None:
        wanted, kept, error = by_row.sum(axis=0).tolist()
        self.wanted += wanted
        self.kept += kept
        self.error += error


@njit(fastmath={"reassoc"}, cache=True)  # which lets the sums run in vectors, and must not reach a rounding
def _row_sums(before: Any, change: Any, after: Any) -> tuple[Any, Any, Any]:
    wanted = _F32(0)
    kept = _F32(0)
    error = _F32(0)
    for i in range(len(before)):
        made = after[i] - before[i]
        wanted += change[i] * change[i]
        kept += made * change[i]
        error += (made - change[i]) * (made - change[i])
    return wanted, kept, error


@njit(cache=True)
def _row_to_bfloat16(before: Any, change: Any, out: Any) -> tuple[Any, Any, Any]:
    after = before + change
    bits = after.view(np.uint32)
    for i in range(len(bits)):
        nearest = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) & 0xFFFF0000  # a tie goes to the even one
        bits[i] = _NAN if bits[i] & 0x7FFFFFFF > 0x7F800000 else nearest
        out[i] = bits[i] >> 16
    return _row_sums(before, change, after)


@njit(parallel=True, cache=True)
def _to_bfloat16(before: Any, change: Any, out: Any) -> np.ndarray:
    sums = np.empty((len(before), 3))
    for row in prange(len(before)):
        sums[row] = _row_to_bfloat16(before[row], change[row], out[row])
    return sums


@njit(cache=True)
def _row_maxima(before: Any, change: Any, out: Any) -> None:
    bits = (before + change).view(np.int32)  # without their signs, floats are in the order of their bits
    for block in range(len(out)):
        largest = np.int32(0)
        for i in range(BLOCK):
            largest = max(largest, np.int32(bits[np.uint64(BLOCK * block + i)] & 0x7FFFFFFF))
        out[block] = largest


@njit(parallel=True, cache=True)
def _block_maxima(before: Any, change: Any) -> np.ndarray:
    out = np.empty((len(before), before.shape[1] // BLOCK), np.int32)
    for row in prange(len(before)):
        _row_maxima(before[row], change[row], out[row])
    return out.view(_F32)


@njit(error_model="numpy", cache=True)
def _row_to_codes(before: Any, change: Any, block_scales: Any, global_scale: Any, out: Any) -> tuple[Any, Any, Any]:
    scales = np.empty_like(before)
    for block in range(len(block_scales)):
        for i in range(BLOCK):
            scales[np.uint64(BLOCK * block + i)] = block_scales[block]
    after = np.empty_like(before)
    codes = np.empty(len(before), np.uint8)
    for i in range(len(before)):  # `quantize` explains the steps
        scaled = (before[i] + change[i]) / (scales[i] * global_scale)
        size = abs(scaled)
        halves = np.rint(min(size, _F32(2)) * _F32(2))
        ones = np.rint(min(max(size, _F32(2)), _F32(4)) - _F32(2))
        twos = np.rint(min(max(size, _F32(4)), _F32(6)) / _F32(2) - _F32(2))
        codes[i] = np.int32(halves + ones + twos) + (8 if scaled < 0 else 0)
        after[i] = np.copysign(halves / _F32(2) + ones + twos * _F32(2), scaled) * scales[i] * global_scale
    pairs = codes.view(np.uint16)
    for i in range(len(pairs)):
        out[i] = pairs[i] | pairs[i] >> 4
    return _row_sums(before, change, after)


@njit(parallel=True, cache=True)
def _to_codes(before: Any, change: Any, block_scales: Any, global_scale: Any, out: Any) -> np.ndarray:
    sums = np.empty((len(before), 3))
    for row in prange(len(before)):
        sums[row] = _row_to_codes(before[row], change[row], block_scales[row], global_scale, out[row])
    return sums
