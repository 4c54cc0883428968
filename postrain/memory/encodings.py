"""Reads the signs of a stack of matrices in each of the encodings that a weight, or a copy of one, may have.

Every operation stays on the tensor's device and takes at most `PIECE` elements, as that device may be nearly full.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

PIECE = 1 << 22
TILE_ROWS = 64
TILE_COLUMNS = 16
MARLIN_TILE_WORDS = TILE_ROWS * TILE_COLUMNS // 8
_NORM_TOLERANCE = 0.01  # rounding to bfloat16 moves a value by 0.4% at most


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yields views that cover the tensor in order, each of at most `PIECE` elements."""
    if tensor.numel() <= PIECE:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) <= PIECE:
        yield from tensor.split(PIECE // row)
    else:
        for part in tensor:
            yield from pieces(part)


@dataclass(frozen=True)
class Tally:
    """What no rearrangement of a matrix's values changes."""

    positive: int
    negative: int
    codes: tuple[int, ...] = ()  # of 4-bit values: how often each of the 16 occurs
    squares: float | None = None  # of floats: the sum of their squares

    def __add__(self, other: "Tally") -> "Tally":
        codes = tuple(map(sum, zip(self.codes, other.codes, strict=True)))
        squares = None if self.squares is None or other.squares is None else self.squares + other.squares
        return Tally(self.positive + other.positive, self.negative + other.negative, codes, squares)

    def matches(self, other: "Tally") -> bool:
        """Says whether both may be of the same values, by all that their encodings let one compare."""
        if (self.positive, self.negative) != (other.positive, other.negative) or not (self.positive and self.negative):
            return False
        if self.codes and other.codes:
            return self.codes == other.codes
        if self.squares is not None and other.squares is not None:
            return math.isclose(self.squares, other.squares, rel_tol=_NORM_TOLERANCE)
        return True


class Stack(ABC):
    """Matrices of one shape. `data` has three dimensions, of which the first counts the matrices."""

    def __init__(self, data: Tensor) -> None:
        self.data = data

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives `[matrices, height, width]` in values, however many of them an element holds."""
        return tuple(self.data.shape)

    @abstractmethod
    def signs(self, rows: slice, columns: slice) -> Tensor:
        """Gives -1, 0 or 1 for this part of every matrix, as int8 `[matrices, rows, columns]`."""


class Floats(Stack):
    """Floats of 16 bits or more."""

    def signs(self, rows: slice, columns: slice) -> Tensor:
        values = self.data[:, rows, columns]
        return (values > 0).to(torch.int8) - (values < 0).to(torch.int8)

    @staticmethod
    def tally(data: Tensor) -> Tally:
        counts = torch.zeros(2, dtype=torch.int64, device=data.device)
        squares = torch.zeros((), dtype=torch.float64, device=data.device)
        for piece in pieces(data):
            counts += torch.stack([(piece > 0).count_nonzero(), (piece < 0).count_nonzero()])
            squares += piece.float().square().sum()
        positive, negative = counts.tolist()
        return Tally(positive, negative, squares=squares.item())


class Bytes(Stack):
    """FP8 or int8 values, as uint8."""

    def signs(self, rows: slice, columns: slice) -> Tensor:
        return _signs_of_bits(self.data[:, rows, columns], sign_bit=0x80)

    @staticmethod
    def tally(data: Tensor) -> Tally:
        counts = torch.zeros(256, dtype=torch.int64, device=data.device)
        for piece in pieces(data):
            counts += torch.bincount(piece.flatten(), minlength=256)
        return Tally(int(counts[1:0x80].sum()), int(counts[0x81:].sum()))


class Codes(Stack):
    """4-bit values as a checkpoint stores them: uint8 `[matrices, height, width / 2]`."""

    @property
    def shape(self) -> tuple[int, ...]:
        count, height, pairs = self.data.shape
        return count, height, 2 * pairs

    def signs(self, rows: slice, columns: slice) -> Tensor:
        return _signs_of_codes(self.data[:, rows, columns.start // 2 : columns.stop // 2])

    @staticmethod
    def tally(data: Tensor) -> Tally:
        pairs = torch.zeros(256, dtype=torch.int64, device=data.device)
        for piece in pieces(data):
            pairs += torch.bincount(piece.flatten(), minlength=256)
        table = pairs.view(16, 16)
        codes = tuple((table.sum(0) + table.sum(1)).tolist())
        return Tally(sum(codes[1:8]), sum(codes[9:]), codes)  # 0 and 8 are the two zeros


class MarlinCodes(Codes):
    """4-bit values as vLLM repacks them for Marlin: int32 `[matrices, width / 16, 2 * height]`, viewed as uint8.

    Each tile of 64 rows and 16 columns lies in 128 consecutive words. `signs` reads one whole tile.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        count, tile_columns, length = self.data.shape
        return count, 2 * length // TILE_COLUMNS, tile_columns * TILE_COLUMNS

    def signs(self, rows: slice, columns: slice) -> Tensor:
        row_bytes = TILE_COLUMNS // 2
        tile = self.data[:, columns.start // TILE_COLUMNS, rows.start * row_bytes : rows.stop * row_bytes]
        # The stored order, slowest first: row % 8, column // 2 % 4, row // 16, column % 2, row // 8 % 2, column // 8.
        stored = _signs_of_codes(tile).view(-1, 8, 4, 4, 2, 2, 2)
        return stored.permute(0, 3, 5, 1, 6, 2, 4).reshape(-1, TILE_ROWS, TILE_COLUMNS)


def _signs_of_bits(bits: Tensor, sign_bit: int) -> Tensor:
    nonzero = ((bits & (sign_bit - 1)) != 0).to(torch.int8)
    return torch.where((bits & sign_bit) != 0, -nonzero, nonzero)


def _signs_of_codes(pairs: Tensor) -> Tensor:
    return _signs_of_bits(torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2), sign_bit=0x8)
