"""NVFP4 experts as vLLM lays them out for its Marlin kernels, so that the trainer needs no copy of its own.

vLLM's `prepare_nvfp4_moe_layer_for_marlin` does four things to a stack of experts:

- It pads the intermediate size with zeros: the rows of gate and of up, each by itself, and the columns of down.
- It permutes codes and block scales within tiles of 64 rows and 16 columns.
- It multiplies all block scales by one power of two, and divides the global scales by it.
- It rewrites each block scale in a format without sign or subnormals, and zeroes those that do not fit.

Only the last loses anything. The blocks that it loses are read from the checkpoint and kept beside vLLM's tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from postrain.errors import PostrainError
from postrain.nvfp4.codec import BLOCK, MAGNITUDES, Packed, Weight

TILE_ROWS = 64
# vLLM folds the exponent biases of its bfloat16 kernel into the global scales.
GLOBAL_SCALE_BIAS = 2.0**119
MAX_ZEROED_SHARE = 0.01  # a kept block takes 40 bytes, and Marlin's takes 9
_SMALLEST_SCALE = 2.0**-6
_SMALLEST_SCALE_BITS = 0x08
_SIGN_BIT = 0x80


@dataclass(frozen=True)
class ZeroedBlocks:
    """The blocks of a stack whose scale is zero in Marlin's tensors, but not in the checkpoint."""

    positions: Tensor  # int64 [blocks], ascending, in the stack viewed as [experts * out * in / 16, 16]
    values: Tensor  # bfloat16 [blocks, 16]: code * block scale, which that type holds exactly
    bounds: tuple[int, ...]  # expert `e` has blocks `bounds[e]` to `bounds[e + 1]`

    def restore(self, experts: slice, out: Tensor) -> None:
        """Writes the blocks of these experts into their decoded matrices, `[experts, out, in]`."""
        own = slice(self.bounds[experts.start], self.bounds[experts.stop])
        if own.start < own.stop:
            first = experts.start * out[0].numel() // BLOCK
            out.view(-1, BLOCK).index_copy_(0, self.positions[own] - first, self.values[own].to(out.dtype))


@dataclass(frozen=True)
class MarlinPacked:
    """A stack of NVFP4 matrices `[experts, out, in]` in the tensors that vLLM prepared for bfloat16 activations.

    On a GPU, `ops.grouped_linear` takes it wherever it takes `Packed`, and multiplies by the checkpoint's values.

        originals = [[base.read(gate), base.read(up)] for gate, up in names_by_expert]
        weight = MarlinPacked.from_vllm(layer.w13_weight, layer.w13_weight_scale, layer.w13_weight_scale_2, originals)
    """

    words: Tensor  # int32 [experts, padded in / 16, 2 * padded out]
    scales: Tensor  # one byte each, [experts, padded in / 16, padded out]
    global_scale: Tensor  # float32 [experts], times GLOBAL_SCALE_BIAS
    shape: tuple[int, int, int]  # without the padding
    parts: int  # how many matrices of one height lie above each other: 2 for gate and up
    zeroed: ZeroedBlocks | None = None

    def __post_init__(self) -> None:
        count, height, width = self.shape
        _, blocks, rows = self.scales.shape if self.scales.ndim == 3 else (0, 0, 0)
        found = [(tuple(t.shape), t.is_contiguous()) for t in (self.words, self.scales, self.global_scale)]
        if (
            found != [((count, blocks, 2 * rows), True), ((count, blocks, rows), True), ((count,), True)]
            or (self.words.dtype, self.scales.itemsize, self.global_scale.dtype) != (torch.int32, 1, torch.float32)
            or rows % (self.parts * TILE_ROWS)
            or blocks * BLOCK % TILE_ROWS
            or not 0 <= rows - height < 2 * TILE_ROWS * self.parts
            or not 0 <= blocks * BLOCK - width < 2 * TILE_ROWS
        ):
            tensors = ", ".join(f"{t.dtype} {list(t.shape)}" for t in (self.words, self.scales, self.global_scale))
            raise PostrainError(f"vLLM's tensors ({tensors}) are not Marlin's layout of {list(self.shape)} weights.")

    @classmethod
    def from_vllm(
        cls, words: Tensor, scales: Tensor, global_scale: Tensor, originals: Sequence[Sequence[Packed]]
    ) -> "MarlinPacked":
        """Wraps vLLM's tensors without copying them, and refuses them if they cannot give the checkpoint's values.

        `originals` has the checkpoint's matrices for each expert, on the CPU: gate and up, or down. Their scales are
        read, and of their codes only the blocks that vLLM zeroed.
        """
        shapes = {matrix.shape for matrices in originals for matrix in matrices}
        if len(shapes) != 1:
            raise PostrainError(f"Marlin's layout holds matrices of one shape, but these have {sorted(shapes)}.")
        ((height, width),) = shapes
        parts = len(originals[0])
        shape = (len(originals), parts * height, width)
        weight = cls(words, scales, global_scale, shape, parts)
        zeroed = _zeroed_blocks(originals, _scale_factor(global_scale, originals), words.device)
        return weight if zeroed is None else cls(words, scales, global_scale, shape, parts, zeroed)

    def multipliers(self) -> Tensor:
        """Returns `[experts]` float32: what each expert's code * block scale is multiplied by."""
        return self.global_scale * (1 / GLOBAL_SCALE_BIAS)

    def decode_expert(self, expert: int) -> Tensor:
        """Returns one expert's `[out, in]` values in float32. It needs only PyTorch, so it works on any device."""
        _, height, width = self.shape
        _, blocks, rows = self.scales.shape
        # Slowest first, a tile's codes go by row % 8, column // 2 % 4, row // 16, column % 2, row // 8 % 2 and
        # column // 8. Its scales go by row % 8, row // 32, row // 8 % 2 and row // 16 % 2.
        codes = _code_values(self.words[expert].view(torch.uint8)).view(blocks, -1, 8, 4, 4, 2, 2, 2)
        codes = codes.permute(1, 4, 6, 2, 0, 7, 3, 5).reshape(rows, blocks, BLOCK)
        bits = self.scales[expert].view(torch.uint8).view(blocks, -1, 8, 2, 2, 2)
        bits = bits.permute(1, 3, 5, 4, 2, 0).reshape(rows, blocks, 1).int()
        # Five bits of exponent, biased by 22, and three of mantissa.
        scales = torch.where(bits == 0, 0, (bits << 20) + ((127 - 22) << 23)).view(torch.float32)
        padded = (codes * scales).view(self.parts, rows // self.parts, -1)
        values = padded[:, : height // self.parts, :width].contiguous().view(1, height, width)
        if self.zeroed:
            self.zeroed.restore(slice(expert, expert + 1), values)
        return values[0] * self.multipliers()[expert]


# A weight as an engine holds it. A checkpoint has only `Weight`s.
EngineWeight = Weight | MarlinPacked
GroupedWeight = Packed | MarlinPacked | Tensor  # what a device's kernels multiply by, which `fp8.py` widens FP8 to


def _code_values(pairs: Tensor) -> Tensor:
    """Returns the two float32 values of each byte."""
    table = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)], dtype=torch.float32, device=pairs.device)
    return table[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()]


def _scale_factor(global_scale: Tensor, originals: Sequence[Sequence[Packed]]) -> float:
    """Returns the power of two that vLLM moved from the global scales into the block scales."""
    held = [scale / GLOBAL_SCALE_BIAS for scale in global_scale.tolist()]
    stored = [[matrix.global_scale.item() for matrix in matrices] for matrices in originals]
    factor = next((scales[0] / scale for scale, scales in zip(held, stored, strict=True) if scale), 1.0)
    for expert, (scale, scales) in enumerate(zip(held, stored, strict=True)):
        if len(set(scales)) > 1:
            raise PostrainError(f"Gate and up of local expert {expert} have different global scales; vLLM keeps one.")
        if math.frexp(factor)[0] != 0.5 or not 1 <= factor < 2**18 or scale * factor != scales[0]:
            raise PostrainError(
                f"vLLM's global scale of local expert {expert} is not the checkpoint's {scales[0]:.4g}. Either vLLM "
                "holds another expert there, or Marlin's layout for bfloat16 has no room for that scale."
            )
        if 0 < abs(scale) < torch.finfo(torch.float32).smallest_normal:
            raise PostrainError(f"The global scale {scales[0]:.4g} is too small to decode from Marlin's layout.")
    return factor


def _zeroed_in(matrix: Packed, factor: float) -> tuple[Tensor, Tensor]:
    """Returns the numbers of the matrix's blocks that vLLM zeroes, and their values times `factor`."""
    bits = matrix.block_scales.view(torch.uint8)
    # Subtracting one takes zero out of the way. Most matrices need no closer look than this.
    ordinary = (bits - 1).min() >= _SMALLEST_SCALE_BITS - 1 and bits.max() <= _SIGN_BIT
    scales = (matrix.block_scales[:0] if ordinary else matrix.block_scales).float() * factor
    rows, blocks = ((scales != 0) & (scales < _SMALLEST_SCALE)).nonzero(as_tuple=True)
    codes = _code_values(matrix.codes.unflatten(1, (-1, BLOCK // 2))[rows, blocks])
    return rows * bits.shape[1] + blocks, (codes * scales[rows, blocks, None]).bfloat16()


def _zeroed_blocks(originals: Sequence[Sequence[Packed]], factor: float, device: torch.device) -> ZeroedBlocks | None:
    matrices = [matrix for siblings in originals for matrix in siblings]
    size = matrices[0].block_scales.numel()
    numbers, values = zip(*(_zeroed_in(matrix, factor) for matrix in matrices), strict=True)
    bounds = (0, *accumulate(map(len, numbers)))[:: len(originals[0])]
    if not bounds[-1]:
        return None
    if (share := bounds[-1] / (size * len(matrices))) > MAX_ZEROED_SHARE:
        raise PostrainError(
            f"Marlin's layout zeroes {share:.1%} of these experts' block scales, which are negative or too small for "
            f"it. The trainer keeps at most {MAX_ZEROED_SHARE:.0%} of the blocks beside the shared ones."
        )
    positions = torch.cat([index * size + each for index, each in enumerate(numbers)])
    return ZeroedBlocks(positions.to(device), torch.cat(values).to(device), bounds)
