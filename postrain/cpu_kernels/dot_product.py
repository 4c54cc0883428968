"""`x @ W.T` for long rows: each sum is a dot product that runs along a row of both matrices, a vector at a time.

Nothing is transposed, so a weight is read once and in order. Four of its rows at a time are brought into the
first-level cache, and tiles of `x` are multiplied by them with their sums in registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from postrain.cpu_kernels.launch import compiled
from postrain.cpu_kernels.matrices import (
    FLOAT32,
    NVFP4,
    DealingDecoder,
    Matrix,
    Reader,
    deal,
    moved,
    pack,
    part,
    prefetch_rows,
    takes_pairs,
)
from postrain.cpu_kernels.vectors import CACHE_LINE, FLOATS, I64, LANES, PAIRS, VECTOR, Builder, inlined, prefetch

MAX_ROWS = 240 if LANES == 16 else 144  # whose operands stay in the second-level cache, which is larger with AVX-512
_COLUMNS = 4
_TILE_ROWS = 6 if LANES == 16 else 3  # as many as the vector registers hold
_ROW_BYTES = 2048  # of operands that are packed at a time
_AHEAD = 8192  # bytes of the weight that are prefetched before they are needed
_INPUTS = _COLUMNS * _ROW_BYTES
SCRATCH_BYTES = _INPUTS + MAX_ROWS * _ROW_BYTES


class _Tile(NamedTuple):
    """Some packed rows of `x`, and the place of their sums with four rows of the weight."""

    rows: int
    vectors: int
    inputs: int  # an address, as is `sums`
    sums: int
    sums_stride: int
    adding: int  # 1 if the sums have an earlier stretch's products


def _lane_sums(b: Builder, vectors: list[Any]) -> Any:
    """Returns a short vector with the sum of each of four vectors' lanes, all added in the same order."""
    for width in (1, 2):
        low = [LANES + lane - width if lane & width else lane for lane in range(LANES)]
        high = [lane + width for lane in low]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.fadd(b.pick(*pair, low), b.pick(*pair, high)) for pair in pairs]
    (sums,) = vectors
    while (lanes := sums.type.count) > _COLUMNS:
        sums = b.fadd(b.pick(sums, sums, range(lanes // 2)), b.pick(sums, sums, range(lanes // 2, lanes)))
    return sums


def _build_tile(b: Builder, tile: Any, rows: int, paired: bool, weights_at: Callable[[Any], list[Any]]) -> None:
    """Builds the code that multiplies a tile by the vectors `weights_at(index)`, one of each of the weight's rows."""
    inputs = b.pointer(tile.inputs)
    totals = [[b.variable(FLOATS(None)) for _ in range(_COLUMNS)] for _ in range(rows)]
    with b.loop(tile.vectors) as index:
        weights = weights_at(index)
        first_input = b.at(inputs, index, _TILE_ROWS * VECTOR)
        for row, of_row in enumerate(totals):
            value = b.get(FLOATS, b.at(first_input, row, VECTOR))
            for weight, total in zip(weights, of_row, strict=True):
                b.store(b.add_product(value, weight, b.load(total), paired), total)
    results = [_lane_sums(b, [b.load(total) for total in of_row]) for of_row in totals]
    for added in b.cases(tile.adding, range(2)):
        for row, result in enumerate(results):
            target = b.at(tile.sums, row, tile.sums_stride)
            before = b.get(ir.VectorType(ir.FloatType(), _COLUMNS), target) if added else None
            b.put(b.fadd(before, result) if added else result, target)


@inlined
def _multiply_tile(b: Builder, tile: Any, pairs: Any, operands: Any, stride: Any, ahead: Any, ahead_step: Any) -> None:
    """Multiplies by four rows of operands. Meanwhile it prefetches from `ahead`, in steps of `ahead_step`."""
    starts = [b.at(b.pointer(operands), row, stride) for row in range(_COLUMNS)]

    def weights_at(index: Any) -> list[Any]:
        b.prefetch(b.at(ahead, index, ahead_step))
        return [b.get(FLOATS, b.at(start, index, VECTOR)) for start in starts]

    for paired in b.cases(pairs, range(1 + PAIRS)):
        for rows in b.cases(tile.rows, range(1, _TILE_ROWS + 1)):
            _build_tile(b, tile, rows, bool(paired), weights_at)


@inlined
def _decode_in_tile(b: Builder, tile: Any, weight: Any, columns: Any, ahead: Any, copy: Any) -> None:
    """Multiplies by up to four rows of NVFP4 pairs as it decodes them, and writes them to `copy` unless that is 0.

    Meanwhile it prefetches the codes that lie `ahead` bytes after them, a line of each row in turn.
    """
    if not PAIRS:
        return
    reader = Reader(b, weight._replace(address=b.pointer(weight.address), scales=b.pointer(weight.scales)), NVFP4, True)
    sources = [reader.row(b.select(b.below(row, columns), I64(row), I64(0))).matrix for row in range(_COLUMNS)]
    later = b.at(weight.address, ahead)
    target = b.pointer(copy)

    def weights_at(decode: DealingDecoder, copies: int, index: Any) -> list[Any]:
        row = b.at(later, b.urem(index, I64(_COLUMNS)), weight.stride)
        b.prefetch(b.at(row, index, CACHE_LINE // _COLUMNS))
        weights = [decode(source, index) for source in sources]
        for number, vector in enumerate(weights if copies else ()):
            b.put(vector, b.at(b.at(target, index, VECTOR), number, _ROW_BYTES))
        return weights

    for copies in b.cases(b.below(0, copy), range(2)):
        lowest = _TILE_ROWS // 2 + 1 if copies else 1  # the first of several tiles is over half full
        for rows in b.cases(tile.rows, range(lowest, _TILE_ROWS + 1)):
            decode = DealingDecoder(b, has_registers=rows < _TILE_ROWS)
            _build_tile(b, tile, rows, True, partial(weights_at, decode, copies))


class _Stretch(NamedTuple):
    """A part of the depth, for which the rows of `x` lie packed in scratch memory, in tiles of about one height."""

    rows: int
    tile_rows: int
    depth: int
    vectors: int  # which that depth fills
    pairs: int  # 1 if they hold pairs of bfloat16 values
    adding: int
    scratch: int
    next_inputs: Matrix
    next_depth: int


@compiled
def _tile_at(stretch: _Stretch, sums: Matrix, number: int, column: int) -> _Tile:
    row = number * stretch.tile_rows
    height = min(stretch.tile_rows, stretch.rows - row)
    inputs = stretch.scratch + _INPUTS + number * stretch.vectors * _TILE_ROWS * VECTOR
    target = sums.address + row * sums.stride + 4 * column
    return _Tile(height, stretch.vectors, inputs, target, sums.stride, stretch.adding)


@compiled
def _prefetch_inputs(stretch: _Stretch, column: int, columns: int) -> None:
    """Prefetches a share of the next stretch of `x` with each four columns."""
    if stretch.next_depth:
        share = -(-stretch.rows * _COLUMNS // columns)
        first = column // _COLUMNS * share
        prefetch_rows(stretch.next_inputs, first, min(stretch.rows, first + share), stretch.next_depth)


@compiled
def _rows_ahead(weight: Matrix, stretch: _Stretch) -> int:
    return _COLUMNS * max(2, 8 * _AHEAD // (_COLUMNS * stretch.depth * weight.bits))


@compiled
def _by_packed_pairs(stretch: _Stretch, weight: Matrix, sums: Matrix, columns: int) -> None:
    """Multiplies by whole vectors of NVFP4 pairs. The first tile decodes them, while the core multiplies."""
    tiles = -(-stretch.rows // stretch.tile_rows)
    ahead = _rows_ahead(weight, stretch) * weight.stride
    copy = stretch.scratch if tiles > 1 else 0
    deal(stretch.scratch + _INPUTS, tiles * stretch.vectors * _TILE_ROWS)
    for column in range(0, columns, _COLUMNS):
        source = part(weight, column, 0)
        for row in range(_COLUMNS):
            prefetch(moved(source, ahead + row * weight.stride).scales)
        _prefetch_inputs(stretch, column, columns)
        _decode_in_tile(_tile_at(stretch, sums, 0, column), source, columns - column, ahead, copy)
        for number in range(1, tiles):
            _multiply_tile(_tile_at(stretch, sums, number, column), 1, copy, _ROW_BYTES, copy, 0)


@compiled
def _by_any_weight(stretch: _Stretch, weight: Matrix, sums: Matrix, columns: int) -> None:
    """Multiplies by rows as they lie if they are whole operands, and otherwise by a copy."""
    tiles = -(-stretch.rows // stretch.tile_rows)
    rows_ahead = _rows_ahead(weight, stretch)
    step = (LANES << stretch.pairs) * weight.bits >> 3
    are_operands = step == VECTOR and stretch.depth * weight.bits == 8 * VECTOR * stretch.vectors
    for column in range(0, columns, _COLUMNS):
        ahead = part(weight, column + rows_ahead, 0)
        for row in range(_COLUMNS if weight.bits == NVFP4 else 0):
            prefetch(part(ahead, row, 0).scales)
        prefetch_rows(ahead, tiles, _COLUMNS, stretch.depth)  # the tiles prefetch the others
        _prefetch_inputs(stretch, column, columns)
        source = part(weight, column, 0)
        if not are_operands or column + _COLUMNS > columns:
            height = min(_COLUMNS, columns - column)
            pack(source, height, stretch.depth, stretch.pairs, stretch.scratch, _ROW_BYTES, VECTOR)
            source = Matrix(stretch.scratch, FLOAT32 >> stretch.pairs, _ROW_BYTES, 0)
        for number in range(tiles):
            tile = _tile_at(stretch, sums, number, column)
            later = part(ahead, number % _COLUMNS, 0).address
            _multiply_tile(tile, stretch.pairs, source.address, source.stride, later, step)


@compiled
def dot_product(x: Matrix, weight: Matrix, sums: Matrix, rows: int, columns: int, depth: int, scratch: int) -> None:
    """Sets the float32 `sums` to `x @ weight.T`, for up to `MAX_ROWS` rows. It writes whole groups of four columns."""
    pairs = takes_pairs(x, weight)
    values = LANES << pairs
    most = _ROW_BYTES // VECTOR * values
    tiles = -(-rows // _TILE_ROWS)
    tile_rows = -(-rows // tiles)  # `_decode_in_tile` relies on this even split
    for done in range(0, depth, most):
        count = min(most, depth - done)
        following = part(x, 0, done + count), min(most, depth - done - count)
        stretch = _Stretch(rows, tile_rows, count, -(-count // values), pairs, min(1, done), scratch, *following)
        for number in range(tiles):
            tile = _tile_at(stretch, sums, number, 0)
            pack(part(x, number * tile_rows, done), tile.rows, count, pairs, tile.inputs, VECTOR, _TILE_ROWS * VECTOR)
        if pairs and weight.bits == NVFP4 and count % values == 0:
            _by_packed_pairs(stretch, part(weight, 0, done), sums, columns)
        else:
            _by_any_weight(stretch, part(weight, 0, done), sums, columns)
