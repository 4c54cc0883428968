"""Matrices in float32, bfloat16 and NVFP4, and the one way in which kernels read and write them.

A product's operands are vectors of float32 values or, with `pairs`, of twice as many bfloat16 values. A code times its
block scale has at most six significant bits, so both hold it exactly.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from postrain.cpu_kernels.launch import compiled
from postrain.cpu_kernels.vectors import (
    CACHE_LINE,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    PAIRS,
    VECTOR,
    Builder,
    as_value,
    inlined,
    prefetch,
    repeated,
)

# The bits of a value, which name its format.
FLOAT32 = 32
BFLOAT16 = 16
NVFP4 = 4
BITS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16}
_BLOCK = 16  # values with one scale
_GATHER_AHEAD = 16  # rows
_BYTES = ir.VectorType(I8, VECTOR)
_HALVES = ir.VectorType(I16, LANES)
_PAIRED = ir.VectorType(I16, 2 * LANES)
_DEALT = [value for first in range(4) for value in range(first, 2 * LANES, 4)]  # as cards are dealt to four hands


class Matrix(NamedTuple):
    """Where a matrix lies. Each row is contiguous. NVFP4's block scales have an eighth of the codes' stride."""

    address: int
    bits: int
    stride: int  # in bytes
    scales: int


def fields(tensor: Tensor) -> tuple[int, int, int, int]:
    """Returns the fields of the `Matrix` whose rows are the entries of a tensor's first dimension."""
    bits = BITS[tensor.dtype]
    return tensor.data_ptr(), bits, tensor.stride(0) * bits >> 3, 0


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@compiled
def moved(matrix: Matrix, offset: int) -> Matrix:
    return Matrix(matrix.address + offset, matrix.bits, matrix.stride, matrix.scales + (offset >> 3))


@compiled
def part(matrix: Matrix, row: int, column: int) -> Matrix:
    """Returns the matrix that begins at this row and column."""
    return moved(matrix, row * matrix.stride + (column * matrix.bits >> 3))


@compiled
def prefetch_rows(matrix: Matrix, first: int, end: int, count: int) -> None:
    """Prefetches `count` values of each of these rows."""
    for row in range(first, end):
        for offset in range(0, count * matrix.bits >> 3, CACHE_LINE):
            prefetch(matrix.address + row * matrix.stride + offset)


@compiled
def takes_pairs(x: Matrix, weight: Matrix) -> int:
    """Returns 1 if the product of these runs on pairs of bfloat16 values, and otherwise 0."""
    return 1 if PAIRS and x.bits == BFLOAT16 and weight.bits != FLOAT32 else 0


def _products() -> np.ndarray:
    """Returns `[256 scales, 16 codes]`: the float32 bits of each E2M1 code times each E4M3 scale."""
    sizes = np.array([(2 + code % 2) * 2.0 ** (code // 2 - 2) if code > 1 else code / 2 for code in range(8)])
    scales = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()
    return np.outer(scales, [*sizes, *-sizes]).astype(np.float32).view(np.uint32)


def _table(lane: Any) -> np.ndarray:
    """Returns the products as float32, as bfloat16, or as the low bytes of that and then the high ones."""
    if lane == I32:
        return _products()
    halves = (_products() >> 16).astype(np.uint16)
    if lane == I16:
        return halves
    # Sixteen bytes have no room for the negative codes. The XOR that sets the sign brings the other three bits along.
    positive = halves[:, :8] ^ np.arange(8, dtype=np.uint16) << 12
    return np.concatenate([positive & 0xFF, positive >> 8], 1).astype(np.uint8)


def _values_of_codes(b: Builder, scale: Any, lane: Any) -> Any:
    """Loads the table's row for the scale at an address."""
    name = f"nvfp4_{lane}"
    if name not in b.module.globals:
        content = bytearray(_table(lane).tobytes())
        constant = cgutils.global_constant(b.module, name, ir.ArrayType(I8, len(content))(content))
        constant.align = VECTOR
    table = b.pointer(b.module.globals[name])
    row = b.at(table, b.zext(b.get(I8, scale), I64), _BLOCK * lane.width // 8)
    return b.get(ir.VectorType(lane, _BLOCK), row)


def _looked_up(b: Builder, first_scale: Any, second_scale: Any, indices: Any) -> Any:
    """Finds the values of two blocks with one permutation, whose table has a half for each."""
    first, second = (_values_of_codes(b, scale, I16) for scale in (first_scale, second_scale))
    return b.invoke("llvm.x86.avx512.permvar.hi.512", _PAIRED, b.pick(first, second, range(2 * _BLOCK)), indices)


def _decoded_pairs(b: Builder, codes: Any, scale: Any, count: Any) -> Any:
    """Decodes two blocks into a vector of pairs."""
    second = b.at(scale, 1 if count is None else b.zext(b.below(_BLOCK, count), I64))
    packed = b.get(ir.VectorType(I8, _BLOCK), codes, None if count is None else b.ashr(count, I64(1)))
    spread = b.bitcast(b.pick(packed, packed, [byte // 4 for byte in range(VECTOR)]), _PAIRED)
    nibbles = b.and_(b.lshr(spread, repeated(_PAIRED, 0, 4)), repeated(_PAIRED, 15))
    return _looked_up(b, scale, second, b.or_(nibbles, _PAIRED([0] * _BLOCK + [_BLOCK] * _BLOCK)))


class DealingDecoder:
    """Builds the code that decodes two blocks in the order that `deal` makes, for which no bytes need to be spread.

    With `has_registers`, three of those are free to keep its constants.
    """

    def __init__(self, b: Builder, has_registers: bool) -> None:
        shifts = _PAIRED([value % 4 * 4 for value in _DEALT])
        blocks = _PAIRED([value & _BLOCK for value in _DEALT])
        constants = shifts, repeated(_PAIRED, 15), blocks
        self._b = b
        self._constants = tuple(map(b.in_register, constants)) if has_registers else constants

    def __call__(self, matrix: Any, index: Any) -> Any:
        """Reads a whole vector of the first row."""
        b = self._b
        shifts, nibble, blocks = self._constants
        scale = b.at(matrix.scales, index, 2)
        words = b.get(ir.VectorType(I16, 8), b.at(matrix.address, index, _BLOCK))
        copies = b.pick(words, words, [value // 4 for value in _DEALT])
        indices = b.or_(b.and_(b.lshr(copies, shifts), nibble), blocks)
        return b.bitcast(_looked_up(b, scale, b.at(scale, 1), indices), FLOATS)


@inlined
def deal(b: Builder, address: Any, vectors: Any) -> None:
    """Reorders the values within each of these vectors of pairs. A dot product allows that, if both sides have it."""
    with b.loop(vectors) as index:
        place = b.at(address, index, VECTOR)
        values = b.get(_PAIRED, place)
        b.put(b.pick(values, values, _DEALT), place)


def _decoded_floats(b: Builder, codes: Any, scale: Any) -> Any:
    """Decodes one block into a vector with one permutation."""
    words = b.get(ir.VectorType(I32, 2), codes)
    nibbles = b.lshr(b.pick(words, words, [lane // 8 for lane in range(LANES)]), repeated(INTS, *range(0, 32, 4)))
    return b.invoke("llvm.x86.avx512.permvar.si.512", INTS, _values_of_codes(b, scale, I32), nibbles)


def _decoded_halves(b: Builder, codes: Any, scale: Any) -> list[Any]:
    """Decodes one block into two vectors of eight lanes. AVX2 shuffles bytes much faster than it permutes floats.

    Lane `i` first gets the values `i` and `i + 8` in bfloat16. Each of its bytes looks up one byte of those.
    """
    table = _values_of_codes(b, scale, I8)
    packed = b.get(ir.VectorType(I8, _BLOCK // 2), codes)
    spread = b.pick(packed, packed, [(lane + value) // 2 for lane in range(LANES) for value in (0, 0, 8, 8)])
    nibbles = b.lshr(b.bitcast(spread, INTS), repeated(INTS, 0, 4))
    indices = b.or_(b.and_(b.bitcast(nibbles, _BYTES), repeated(_BYTES, 7)), repeated(_BYTES, 0, 8))
    found = _BYTES(ir.Undefined)
    for byte in map(I32, range(VECTOR)):
        found = b.insert_element(found, b.extract_element(table, b.extract_element(indices, byte)), byte)
    signs = b.shl(b.bitcast(nibbles, _PAIRED), repeated(_PAIRED, 12))
    both = b.bitcast(b.xor(b.bitcast(found, _PAIRED), signs), INTS)
    return [b.shl(both, repeated(INTS, 16)), b.and_(both, repeated(INTS, -1 << 16))]


class Reader(NamedTuple):
    """Builds the code that reads one format as a product's operand."""

    b: Builder
    matrix: Any
    bits: int
    pairs: bool

    @property
    def values(self) -> int:
        """How many a vector has."""
        return LANES << self.pairs

    def row(self, number: Any) -> "Reader":
        """Returns a reader of the matrix that begins at this row."""
        address, bits, stride, scales = self.matrix
        scales = self.b.at(scales, number, self.b.ashr(stride, I64(3)))
        return self._replace(matrix=Matrix(self.b.at(address, number, stride), bits, stride, scales))

    def vector(self, index: Any, count: Any = None) -> Any:
        """Reads a vector of the first row, or only its first `count` values, of which there is at least one."""
        b = self.b
        index = as_value(index)
        address = b.at(self.matrix.address, index, self.values * self.bits // 8)
        if self._splits_blocks:
            first, second = self._halves_of(b.lshr(index, I64(1)))
            words = b.select(b.below(0, b.and_(index, I64(1))), second, first)
        elif self.bits == NVFP4:
            scale = b.at(self.matrix.scales, index, self.values // _BLOCK)
            words = _decoded_pairs(b, address, scale, count) if self.pairs else _decoded_floats(b, address, scale)
        elif self.bits == FLOAT32 or self.pairs:
            words = b.get(_PAIRED if self.pairs else INTS, address, count)
        else:
            words = b.shl(b.zext(b.get(_HALVES, address, count), INTS), repeated(INTS, 16))
        return b.bitcast(words, FLOATS)

    def vectors(self, count: Any) -> Iterator[tuple[Any, Any]]:
        """Yields the index and the vector for a loop over `count` values of the first row."""
        b = self.b
        if self._splits_blocks:
            with b.loop(b.udiv(count, I64(_BLOCK))) as block:
                yield from ((b.at(I64(half), block, 2), words) for half, words in enumerate(self._halves_of(block)))
        else:
            yield from ((index, self.vector(index, rest)) for index, rest in whole_and_rest(b, count, self.values))

    @property
    def _splits_blocks(self) -> bool:
        return self.bits == NVFP4 and self.values < _BLOCK

    def _halves_of(self, block: Any) -> list[Any]:
        b = self.b
        return _decoded_halves(b, b.at(self.matrix.address, block, _BLOCK // 2), b.at(self.matrix.scales, block))


def readers(b: Builder, matrix: Any, pairs: Any) -> Iterator[Reader]:
    """Yields a reader for each format. The code that is built with it runs if the matrix and `pairs` are as it says."""
    kinds = [FLOAT32, BFLOAT16, NVFP4, *((BFLOAT16 + 1, NVFP4 + 1) if PAIRS else ())]
    matrix = matrix._replace(address=b.pointer(matrix.address), scales=b.pointer(matrix.scales))
    for kind in b.cases(b.add(matrix.bits, pairs), kinds):
        yield Reader(b, matrix, kind & ~1, bool(kind & 1))


def interleaved(b: Builder, first: Any, second: Any) -> list[Any]:
    """Turns two vectors of bfloat16 values into two whose lanes each pair a value of the first with the second's."""
    halves = b.bitcast(first, _PAIRED), b.bitcast(second, _PAIRED)
    order = [value + row * 2 * LANES for value in range(2 * LANES) for row in range(2)]
    return [b.pick(*halves, order[: 2 * LANES]), b.pick(*halves, order[2 * LANES :])]


def whole_and_rest(b: Builder, count: Any, values: int) -> Iterator[tuple[Any, Any]]:
    """Yields the index and None for a loop over the whole vectors of `count` values, then those of what is left."""
    whole = b.udiv(count, I64(values))
    with b.loop(whole) as index:
        yield index, None
    rest = b.urem(count, I64(values))
    with b.if_then(b.below(0, rest)):
        yield whole, rest


@inlined
def _pack(b: Builder, matrix: Any, rows: Any, count: Any, pairs: Any, target: Any, row_step: Any, step: Any) -> None:
    target = b.pointer(target)
    for reader in readers(b, matrix, pairs):
        with b.loop(rows) as row:
            first = b.at(target, row, row_step)
            for index, vector in reader.row(row).vectors(count):
                b.put(vector, b.at(first, index, step))


@compiled
def pack(matrix: Matrix, rows: int, count: int, pairs: int, target: int, row_step: int, vector_step: int) -> None:
    """Copies `count` values of each row as operands, and fills its last vector with zeros. The steps are in bytes."""
    _pack(matrix, rows, count, pairs, target, row_step, vector_step)


@inlined
def gather(b: Builder, matrix: Any, places: Any, rows: Any, count: Any, target: Any, then: Any) -> None:
    """Copies the rows whose int64 numbers lie at `places` into the matrix `target`, as operands in its format.

    It prefetches them, and what lies `then` bytes after them.
    """
    first_target = b.pointer(target.address)
    for reader in readers(b, matrix, b.zext(b.below(target.bits, FLOAT32), I64)):
        with b.loop(rows) as row:
            later = b.select(b.below(b.at(row, _GATHER_AHEAD), rows), b.at(row, _GATHER_AHEAD), row)
            source, ahead = (reader.row(b.get(I64, b.at(places, number, 8))) for number in (row, later))
            for index, rest in whole_and_rest(b, count, reader.values):
                address = b.at(ahead.matrix.address, index, reader.values * reader.bits // 8)
                b.prefetch(address)
                b.prefetch(b.at(address, then))
                b.put(source.vector(index, rest), b.at(b.at(first_target, row, target.stride), index, VECTOR))


@compiled
def read_row(matrix: Matrix, row: int, count: int, target: int) -> None:
    """Copies a row as float32. The target needs room for whole vectors."""
    pack(part(matrix, row, 0), 1, count, 0, target, 0, VECTOR)


def _rounded(b: Builder, values: Any) -> Any:
    """Rounds float32 values to bfloat16, ties to even."""
    exact = b.bitcast(values, INTS)
    odd = b.and_(b.lshr(exact, repeated(INTS, 16)), repeated(INTS, 1))
    nearest = b.add(b.add(exact, repeated(INTS, 0x7FFF)), odd)
    nearest = b.select(b.fcmp_unordered("uno", values, values), repeated(INTS, 0x7FC00000), nearest)
    return b.trunc(b.lshr(nearest, repeated(INTS, 16)), _HALVES)


@inlined
def _write(b: Builder, source: Any, count: Any, out: Any, adding: Any) -> None:
    for kind in b.cases(b.add(out.bits, adding), [FLOAT32, FLOAT32 + 1, BFLOAT16, BFLOAT16 + 1]):
        before = Reader(b, out, kind & ~1, pairs=False)
        for index, rest in whole_and_rest(b, count, LANES):
            values = b.get(FLOATS, b.at(source, index, VECTOR))
            if kind & 1:
                values = b.fadd(values, before.vector(index, rest))
            words = b.bitcast(values, INTS) if before.bits == FLOAT32 else _rounded(b, values)
            b.put(words, b.at(out.address, index, LANES * before.bits // 8), rest)


@compiled
def write_row(source: int, count: int, out: Matrix, row: int, adding: int) -> None:
    """Rounds `count` float32 values to a row of `out`. If `adding` is 1, it adds what the row has first."""
    _write(source, count, part(out, row, 0), adding)
