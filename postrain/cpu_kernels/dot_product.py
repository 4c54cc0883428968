"""`x @ W.T` for long rows: each sum is a dot product that runs along a row of both matrices, a vector at a time.

Nothing is transposed, so a weight is read once and in order. Four of its rows at a time are decoded into the
first-level cache, and tiles of `x` are multiplied by them with their sums in registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from postrain.cpu_kernels.launch import compiled
from postrain.cpu_kernels.matrices import NVFP4, Matrix, Reader, pack, part, prefetch_rows, readers, takes_pairs
from postrain.cpu_kernels.vectors import FLOATS, I64, LANES, PAIRS, VECTOR, Builder, inlined, prefetch

MAX_ROWS = 144  # whose operands stay in the second-level cache
_COLUMNS = 4
_TILE_ROWS = 6 if LANES == 16 else 3  # as many as the vector registers hold
_ROW_BYTES = 2048  # of operands that are packed at a time
_AHEAD = 8192  # bytes of the weight that are prefetched before they are needed
_INPUTS = _COLUMNS * _ROW_BYTES
SCRATCH_BYTES = _INPUTS + MAX_ROWS * _ROW_BYTES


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


def _build_tile(b: Builder, rows: Any, paired: bool, weight_at: Callable[[Any, int], Any], *tile: Any) -> None:
    """Builds the code that multiplies packed rows of `x` by the vectors `weight_at(index, column)`.

    Meanwhile it prefetches from `ahead`, in steps of `ahead_step`.
    """
    vectors, inputs, sums, adding, ahead, ahead_step = tile
    inputs = b.pointer(inputs)
    for count in b.cases(rows, range(1, _TILE_ROWS + 1)):
        totals = [[b.variable(FLOATS(None)) for _ in range(_COLUMNS)] for _ in range(count)]
        with b.loop(vectors) as index:
            b.prefetch(b.at(ahead, index, ahead_step))
            first_input = b.at(inputs, index, _TILE_ROWS * VECTOR)
            values = [b.get(FLOATS, b.at(first_input, row, VECTOR)) for row in range(count)]
            for column in range(_COLUMNS):
                weight = weight_at(index, column)
                for value, of_row in zip(values, totals, strict=True):
                    b.store(b.add_product(value, weight, b.load(of_row[column]), paired), of_row[column])
        results = [_lane_sums(b, [b.load(total) for total in of_row]) for of_row in totals]
        for added in b.cases(adding, range(2)):
            for row, result in enumerate(results):
                target = b.at(sums.address, row, sums.stride)
                before = b.get(ir.VectorType(ir.FloatType(), _COLUMNS), target) if added else None
                b.put(b.fadd(before, result) if added else result, target)


def _place(b: Builder, packed: Any, index: Any, column: int) -> Any:
    return b.at(b.at(packed, index, _COLUMNS * VECTOR), column, VECTOR)


@inlined
def _tile(b: Builder, rows: Any, pairs: Any, packed: Any, *tile: Any) -> None:
    """Multiplies by the packed rows of the weight."""
    packed = b.pointer(packed)
    for paired in b.cases(pairs, range(1 + PAIRS)):
        _build_tile(b, rows, bool(paired), lambda index, column: b.get(FLOATS, _place(b, packed, index, column)), *tile)


def _pack_vector(reader: Reader, packed: Any, index: Any, column: int) -> Any:
    vector = reader.row(I64(column)).vector(index)
    reader.b.put(vector, _place(reader.b, packed, index, column))
    return vector


@inlined
def _packing_tile(b: Builder, rows: Any, weight: Any, packed: Any, *tile: Any) -> None:
    """Multiplies by whole vectors of NVFP4 pairs as it packs them, so that the core decodes and multiplies at once."""
    for reader in readers(b, weight, I64(1)):
        if reader.pairs and reader.bits == NVFP4:
            _build_tile(b, rows, True, partial(_pack_vector, reader, b.pointer(packed)), *tile)


@compiled
def dot_product(x: Matrix, weight: Matrix, sums: Matrix, rows: int, columns: int, depth: int, scratch: int) -> None:
    """Sets the float32 `sums` to `x @ weight.T`, for up to `MAX_ROWS` rows. It writes whole groups of four columns."""
    pairs = takes_pairs(x, weight)
    values = LANES << pairs
    stretch = _ROW_BYTES // VECTOR * values
    tiles = -(-rows // _TILE_ROWS)
    tile_rows = -(-rows // tiles)
    inputs = scratch + _INPUTS
    rows_per_group = -(-rows * _COLUMNS // columns)  # of the next inputs, to prefetch with each group of columns
    for done in range(0, depth, stretch):
        count = min(stretch, depth - done)
        vectors = -(-count // values)
        next_inputs = part(x, 0, done + count)
        next_count = min(stretch, depth - done - count)
        # A full tile would leave no registers for decoding.
        can_pack_in_tile = pairs and weight.bits == NVFP4 and tile_rows < _TILE_ROWS and count % values == 0
        tile_bytes = vectors * _TILE_ROWS * VECTOR
        rows_ahead = _COLUMNS * max(2, 8 * _AHEAD // (_COLUMNS * stretch * weight.bits))
        for tile in range(tiles):
            row = tile * tile_rows
            target = inputs + tile * tile_bytes
            pack(part(x, row, done), min(tile_rows, rows - row), count, pairs, target, VECTOR, _TILE_ROWS * VECTOR)
        for column in range(0, columns, _COLUMNS):
            ahead = part(weight, column + rows_ahead, done)
            for row in range(_COLUMNS if weight.bits == NVFP4 else 0):
                prefetch(part(ahead, row, 0).scales)
            prefetch_rows(ahead, tiles, _COLUMNS, count)  # the tiles prefetch the others
            row = column // _COLUMNS * rows_per_group
            prefetch_rows(next_inputs, row, min(rows, row + rows_per_group), next_count)
            source = part(weight, column, done)
            packs_in_tile = can_pack_in_tile and column + _COLUMNS <= columns
            if not packs_in_tile:
                pack(source, min(_COLUMNS, columns - column), count, pairs, scratch, VECTOR, _COLUMNS * VECTOR)
            for tile in range(tiles):
                row = tile * tile_rows
                height = min(tile_rows, rows - row)
                own = inputs + tile * tile_bytes
                target = part(sums, row, column)
                later = part(ahead, tile % _COLUMNS, 0).address
                step = values * weight.bits >> 3
                if packs_in_tile and tile == 0:
                    _packing_tile(height, source, scratch, vectors, own, target, done > 0, later, step)
                else:
                    _tile(height, pairs, scratch, vectors, own, target, done > 0, later, step)
