"""Tells by its values whether a tensor is a second copy of a weight.

A size only chooses the weights to compare with. The tensor is a copy of one of them, or of one of its experts, if

- its signs agree with the weight's position by position, as it is or transposed. That survives scaling, decoding and
  quantizing again.
- it has exactly as many positive and negative values. That survives any rearrangement, such as Marlin's.
- it has the bytes of the weight's block scales, which have no signs to tell them by.

Experts that are all zeros, as a dummy checkpoint's are, have no signs either. Zeros of their very shape are a copy.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from postrain.memory.encodings import (
    MARLIN_TILE_WORDS,
    TILE_COLUMNS,
    TILE_ROWS,
    Bytes,
    Codes,
    Floats,
    MarlinCodes,
    Stack,
    Tally,
    pieces,
)
from postrain.nvfp4.codec import Fp8, Packed
from postrain.nvfp4.marlin import EngineWeight, MarlinPacked

_SMALLEST = 1024  # values; below that, a copy costs nothing
_FEWEST_OF_EACH_SIGN = 64  # that must agree: chance never gives that, and nor does a tensor of one sign
_OPPOSITE_SHARE = 0.02
_SAMPLED_ELEMENTS = 1021  # a prime, so that they do not all lie in one column
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _sampled_signs(stack: Stack, transposed: bool = False) -> Tensor:
    """Reads the first, the middle and the last tile of each matrix's diagonal, as `[matrices, signs]` on the host."""
    _, height, width = stack.shape
    if transposed:
        height, width = width, height
    tiles = []
    for half in range(3):
        top = max(0, height // TILE_ROWS - 1) * half // 2 * TILE_ROWS
        left = max(0, width // TILE_COLUMNS - 1) * half // 2 * TILE_COLUMNS
        rows = slice(top, top + TILE_ROWS)
        columns = slice(left, left + TILE_COLUMNS)
        tile = stack.signs(columns, rows).mT if transposed else stack.signs(rows, columns)
        tiles.append(tile.flatten(1))
    return torch.cat(tiles, 1).cpu()


def _signs_agree(ours: Tensor, theirs: Tensor) -> bool:
    """Says whether the one row of `theirs` agrees with a row of `ours`. Quantizing may round small values to zero."""
    products = ours * theirs
    same = products > 0
    agreeing = same.sum(1)
    positive = (same & (ours > 0)).sum(1)
    both_signs = torch.minimum(positive, agreeing - positive) >= _FEWEST_OF_EACH_SIGN
    most = 2 * agreeing >= (ours != 0).sum(1)
    return bool((both_signs & most & ((products < 0).sum(1) <= _OPPOSITE_SHARE * agreeing)).any())


class _Suspect:
    """The whole storage of a tensor that no engine accounts for."""

    def __init__(self, tensor: Tensor) -> None:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.flat = tensor.detach().as_strided((length,), (1,), 0)
        self.shape = tuple(tensor.shape)
        self._signs: dict[tuple[int, ...], list[Tensor]] = {}

    @property
    def sizes(self) -> list[int]:
        """Gives the numbers of values that it may hold: a byte is one 8-bit value, or two of 4 bits."""
        if is_wide_float(self.flat):
            return [len(self.flat)]
        return [2 * self.flat.nbytes, *([self.flat.nbytes] if self.flat.element_size() == 1 else [])]

    @cached_property
    def sampled_bits(self) -> set[int]:
        """Gives the bit patterns of evenly spread elements."""
        bits = self.flat.view(_INTEGERS[self.flat.element_size()])
        return set(bits[:: max(1, len(bits) // _SAMPLED_ELEMENTS)].tolist())

    def has_bytes_of(self, tensor: Tensor) -> bool:
        ours = pieces(self.flat.view(torch.uint8).view(tensor.shape))
        theirs = pieces(tensor.view(torch.uint8))
        return all(torch.equal(a, b.to(a.device)) for a, b in zip(ours, theirs, strict=True))

    def signs_as(self, count: int, height: int, width: int) -> list[Tensor]:
        """Samples its signs as one row, taking it for matrices of this shape and then for their transposes."""
        if (count, height, width) not in self._signs:
            stacks = {False: self._as_stack(count, height, width), True: self._as_stack(count, width, height)}
            self._signs[count, height, width] = [
                _sampled_signs(stack, transposed).view(1, -1) for transposed, stack in stacks.items() if stack
            ]
        return self._signs[count, height, width]

    def _as_stack(self, count: int, height: int, width: int) -> Stack | None:
        if is_wide_float(self.flat):
            return Floats(self.flat.view(count, height, width))
        data = self.flat.view(torch.uint8)
        if len(data) == count * height * width:
            return Bytes(data.view(count, height, width))
        return None if width % 2 else Codes(data.view(count, height, width // 2))

    @cached_property
    def tally(self) -> Tally:
        return Floats.tally(self.flat) if is_wide_float(self.flat) else Codes.tally(self.flat.view(torch.uint8))


class _Original:
    """A weight. What is read from it is kept for the next suspect."""

    def __init__(self, name: str, stack: Floats | Bytes | Codes, stored_shape: tuple[int, ...]) -> None:
        self.name = name
        self.size = math.prod(stack.shape)
        self.matrix_size = math.prod(stack.shape[1:])
        self._stack = stack
        self._stored_shape = stored_shape

    @cached_property
    def _signs(self) -> Tensor:
        return _sampled_signs(self._stack)

    @cached_property
    def _tallies(self) -> list[Tally]:
        return [self._stack.tally(matrix) for matrix in self._stack.data]

    def is_zeros_like(self, suspect: _Suspect) -> bool:
        """Says whether both are stacks of zeros of one shape: as stored, decoded, or either of these transposed."""
        count, height, width = self._stack.shape
        shapes = (self._stack.shape, self._stored_shape, (count, width, height), (count, width, height // 2))
        return count > 1 and suspect.shape in shapes and suspect.sampled_bits == {0} and not self._signs.any()

    def has_signs_of(self, suspect: _Suspect, size: int) -> bool:
        """Compares with all of its matrices together if `size` is theirs, and else with each."""
        count, height, width = self._stack.shape
        whole = size == self.size
        ours = self._signs.view(1, -1) if whole else self._signs
        return any(_signs_agree(ours, theirs) for theirs in suspect.signs_as(count if whole else 1, height, width))

    def has_tally_of(self, suspect: _Suspect, size: int) -> bool:
        if not (self._signs.any() and suspect.tally.positive and suspect.tally.negative):
            return False  # without reading all of the weight
        ours = [reduce(add, self._tallies)] if size == self.size else self._tallies
        return any(map(suspect.tally.matches, ours))


def _as_stack(data: Tensor, fp8: bool) -> Floats | Bytes | Codes | None:
    """Takes a tensor of a weight for what its type says, or for block scales, which gives None."""
    matrices = data.detach().unsqueeze(0).flatten(0, -3)
    if is_wide_float(data):
        return Floats(matrices)
    if fp8:
        return Bytes(matrices.view(torch.uint8))
    if data.dtype == torch.uint8:
        return Codes(matrices)
    if data.dtype == torch.int32 and data.shape[-1] % MARLIN_TILE_WORDS == 0 and data.is_contiguous():
        return MarlinCodes(matrices.view(torch.uint8))
    return None


def _matrix_tensors(weights: Mapping[str, EngineWeight]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        if isinstance(weight, Packed):
            yield name, weight.codes
            yield f"the block scales of {name}", weight.block_scales
        elif isinstance(weight, MarlinPacked):
            yield name, weight.words
            yield f"the block scales of {name}", weight.scales
        elif isinstance(weight, Fp8):
            yield name, weight.values
        elif weight.ndim > 1:
            yield name, weight


class CopyFinder:
    """Finds the weight that a tensor is a copy of. No value is read unless sizes agree."""

    def __init__(self, weights: Mapping[str, EngineWeight]) -> None:
        self._originals: dict[int, list[_Original]] = defaultdict(list)
        self._scales: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
        for name, tensor in _matrix_tensors(weights):
            if stack := _as_stack(tensor, isinstance(weights.get(name), Fp8)):
                original = _Original(name, stack, tuple(tensor.shape))
                for size in {original.size, original.matrix_size}:
                    if size >= _SMALLEST:
                        self._originals[size].append(original)
            elif tensor.element_size() == 1 and tensor.numel() >= _SMALLEST:
                self._scales[tensor.nbytes].append((name, tensor.detach()))

    def original_of(self, tensor: Tensor) -> str | None:
        """Names the weight whose values fill this tensor's storage, if there is one."""
        if tensor.dtype == torch.bool or tensor.is_complex():
            return None
        suspect = _Suspect(tensor)
        candidates = [(original, size) for size in suspect.sizes for original in self._originals.get(size, [])]
        scales = self._scales.get(suspect.flat.nbytes, []) if tensor.element_size() == 1 else []
        if not (candidates or scales):
            return None
        if len(suspect.sampled_bits) == 1:
            return next((original.name for original, _ in candidates if original.is_zeros_like(suspect)), None)
        for original, size in candidates:
            if original.has_signs_of(suspect, size):
                return original.name
        for name, block_scales in scales:
            if suspect.has_bytes_of(block_scales):
                return name
        for original, size in candidates:  # last, as this reads all of both
            if size == suspect.sizes[0] and original.has_tally_of(suspect, size):
                return original.name
        return None
