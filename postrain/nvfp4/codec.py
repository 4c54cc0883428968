"""NVFP4 weights: 4-bit E2M1 codes, an E4M3 scale per 16 inputs, and an fp32 scale per matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# How many values are decoded at a time: a tile that stays in a CPU's cache, or a few experts on a GPU.
CPU_TILE_VALUES = 1 << 20
GPU_BUFFER_VALUES = 1 << 28
HEAD_STRETCH_VALUES = 1 << 26  # of a quantized head, which may be larger than the whole buffer
_E4M3_MIN = 2.0**-9
_E4M3_MAX = 448.0


@dataclass(frozen=True)
class Packed:
    """A matrix `[out, in]`, or a stack of them, whose values are code * block scale * global scale."""

    codes: Tensor  # uint8 [..., out, in / 2], the even input in the low nibble
    block_scales: Tensor  # float8_e4m3fn [..., out, in / 16]
    global_scale: Tensor  # float32 [...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    def rows(self, rows: slice) -> "Packed":
        return Packed(self.codes[..., rows, :], self.block_scales[..., rows, :], self.global_scale)

    def unsqueeze(self, dim: int) -> "Packed":
        return Packed(self.codes.unsqueeze(dim), self.block_scales.unsqueeze(dim), self.global_scale.unsqueeze(dim))


@dataclass(frozen=True)
class Fp8:
    """A matrix `[out, in]`, or a stack of one, whose values are an 8-bit float times the scale of its row."""

    values: Tensor  # float8_e4m3fn [..., out, in]
    row_scales: Tensor  # float32 [..., out]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def unsqueeze(self, dim: int) -> "Fp8":
        return Fp8(self.values.unsqueeze(dim), self.row_scales.unsqueeze(dim))


Weight = Packed | Fp8 | Tensor


def global_scale_for(*weights: Tensor) -> Tensor:
    """Returns one scale for matrices that an engine fuses. It is 1 for all zeros, to keep block scales finite."""
    amax = torch.stack([weight.abs().max().float() for weight in weights]).max()
    return torch.where(amax == 0, 1.0, amax / (MAGNITUDES[-1] * _E4M3_MAX))


def block_scales_for(maxima: Tensor, global_scale: Tensor) -> Tensor:
    """Returns the scales of blocks whose largest magnitudes are `maxima`."""
    ideal = maxima / (MAGNITUDES[-1] * global_scale)
    return torch.where(ideal == 0, 1.0, ideal).clamp(_E4M3_MIN, _E4M3_MAX).to(torch.float8_e4m3fn)


def quantize(weight: Tensor, global_scale: Tensor | None = None) -> Packed:
    """Rounds a matrix to the nearest NVFP4 values, ties to the even code."""
    if global_scale is None:
        global_scale = global_scale_for(weight)
    blocks = weight.float().unflatten(-1, (-1, BLOCK))
    block_scales = block_scales_for(blocks.abs().amax(-1), global_scale)
    scaled = (blocks / (block_scales.float() * global_scale).unsqueeze(-1)).flatten(-2)
    size = scaled.abs()
    # The grid's step is 0.5 up to 2, 1 up to 4 and 2 up to 6. Each term counts the steps within one stretch, and
    # as every stretch starts on an even code, round() breaks ties as the format asks.
    steps = (size.clamp(max=2) * 2).round() + (size.clamp(2, 4) - 2).round() + (size.clamp(4, 6) / 2 - 2).round()
    codes = steps.to(torch.uint8) | (scaled < 0).to(torch.uint8) << 3
    return Packed(codes[..., 0::2] | codes[..., 1::2] << 4, block_scales, global_scale)
