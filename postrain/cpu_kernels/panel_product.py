"""`x @ W`, and `x @ W.T` for short rows: each lane of a vector has the sum of one column.

A panel of the weight, `_DEPTH` lines of two vectors, is decoded into the first-level cache, and tiles of `x` are
multiplied by it with their sums in registers. With `pairs`, a line holds two neighbours in depth.
"""

from typing import Any

from postrain.cpu_kernels.launch import compiled
from postrain.cpu_kernels.matrices import (
    FLOAT32,
    NVFP4,
    Matrix,
    Reader,
    interleaved,
    pack,
    part,
    prefetch_rows,
    readers,
    takes_pairs,
)
from postrain.cpu_kernels.vectors import FLOATS, I64, LANES, PAIRS, VECTOR, Builder, inlined, transpose_square

WIDTH = 2 * LANES
_DEPTH = 128
_LINE = 2 * VECTOR
_INPUT_ROW = 4 * _DEPTH
_TILE_ROWS = 12 if LANES == 16 else 6  # as many as the vector registers hold
_SHORT_LINES = (LANES // 4, LANES // 2)  # operands in a row of LoRA's B, at the usual low ranks
_MAX_ROWS = 240  # whose operands stay in the second-level cache
# Where the scratch memory has what, after the panel: rows of the weight that are to be transposed, and the inputs.
_UNTRANSPOSED = _DEPTH * _LINE
_INPUTS = _UNTRANSPOSED + LANES * _INPUT_ROW
SCRATCH_BYTES = _INPUTS + _MAX_ROWS * _INPUT_ROW


@inlined
def _tile(b: Builder, rows: Any, columns: Any, pairs: Any, lines: Any, inputs: Any, panel: Any, *rest: Any) -> None:
    sums, adding = rest
    inputs = b.pointer(inputs)
    panel = b.pointer(panel)
    for paired in b.cases(pairs, range(1 + PAIRS)):
        for wide in b.cases(b.below(LANES, columns), range(2)):
            for count in b.cases(rows, range(1, _TILE_ROWS + 1)):
                places = [(row, vector) for row in range(count) for vector in range(1 + wide)]
                targets = [b.at(b.at(sums.address, row, sums.stride), vector, VECTOR) for row, vector in places]
                totals = [b.variable(FLOATS(None)) for _ in places]
                with b.if_then(b.below(0, adding)):
                    for total, target in zip(totals, targets, strict=True):
                        b.store(b.get(FLOATS, target), total)
                with b.loop(lines) as index:
                    line = b.at(panel, index, _LINE)
                    weights = [b.get(FLOATS, b.at(line, vector, VECTOR)) for vector in range(1 + wide)]
                    for (row, vector), total in zip(places, totals, strict=True):
                        value = b.splat(b.get(FLOATS.element, b.at(b.at(inputs, index, 4), row, _INPUT_ROW)))
                        b.store(b.add_product(value, weights[vector], b.load(total), bool(paired)), total)
                for total, target in zip(totals, targets, strict=True):
                    b.put(b.load(total), target)


def _line(reader: Reader, index: Any, depth: Any, columns: Any, ahead: Any) -> list[Any]:
    """Reads a line of the panel. `columns` is None if it is full."""
    b = reader.b
    first = b.at(I64(0), index, 1 + reader.pairs)
    rows = [reader.row(first)]
    if reader.pairs:  # after an odd depth, the last row repeats and meets a 0 of `x`
        rows.append(reader.row(b.select(b.below(b.at(first, 1), depth), b.at(first, 1), first)))
    for row in rows:
        b.prefetch(b.at(row.matrix.address, ahead))
        if reader.bits == NVFP4:
            b.prefetch(b.at(row.matrix.scales, b.ashr(ahead, I64(3))))
    if reader.pairs:
        return interleaved(b, *(row.vector(0, columns) for row in rows))
    if columns is None:
        return [rows[0].vector(0), rows[0].vector(1)]
    second = b.zext(b.below(LANES, columns), I64)  # or the first again, as no tile reads it
    return [rows[0].vector(0, columns), rows[0].vector(second, b.at(columns, second, -LANES))]


@inlined
def _panel_of_rows(b: Builder, weight: Any, depth: Any, columns: Any, pairs: Any, panel: Any, ahead: Any) -> None:
    """Fills the panel from `depth` rows. Meanwhile it prefetches what is `ahead` bytes after each."""
    for reader in readers(b, weight, pairs):
        for narrow in b.cases(b.below(columns, WIDTH), range(2)):
            with b.loop(b.ashr(b.add(depth, pairs), pairs)) as index:
                for number, vector in enumerate(_line(reader, index, depth, columns if narrow else None, ahead)):
                    b.put(vector, b.at(b.at(panel, index, _LINE), number, VECTOR))


@inlined
def _panel_of_short_columns(b: Builder, address: Any, lines: Any, panel: Any) -> None:
    """Fills the panel from `WIDTH` rows that lie end to end, and have fewer operands than a vector has lanes."""
    for count in b.cases(lines, _SHORT_LINES):
        for half in range(2):
            vectors = [b.get(FLOATS, b.at(address, half * count + number, VECTOR)) for number in range(count)]
            for _ in range(count.bit_length() - 1):  # each round parts the even lanes from the odd ones
                neighbours = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [b.pick(*two, range(odd, WIDTH, 2)) for odd in range(2) for two in neighbours]
            for line, vector in enumerate(vectors):
                b.put(vector, b.at(panel, line * _LINE + half * VECTOR))


@compiled
def _panel_of_columns(weight: Matrix, depth: int, columns: int, pairs: int, scratch: int) -> None:
    lines = depth >> pairs
    are_operands = weight.bits == FLOAT32 >> pairs and 8 * weight.stride == depth * weight.bits == FLOAT32 * lines
    if are_operands and columns == WIDTH and lines in _SHORT_LINES:
        _panel_of_short_columns(weight.address, lines, scratch)
        return
    rows = scratch + _UNTRANSPOSED
    for first in range(0, columns, LANES):
        pack(part(weight, first, 0), min(LANES, columns - first), depth, pairs, rows, _INPUT_ROW, VECTOR)
        for line in range(0, (depth + pairs) >> pairs, LANES):
            transpose_square(rows + 4 * line, _INPUT_ROW, scratch + line * _LINE + 4 * first, _LINE)


@compiled
def panel_product(
    x: Matrix, weight: Matrix, sums: Matrix, size: tuple[int, int, int], transposed: bool, adding: bool, scratch: int
) -> None:
    """Sets the float32 `sums` to `x @ weight`, or to `x @ weight.T`, or adds that to them.

    `size` is (rows, columns, depth). It writes whole vectors of `sums`.
    """
    all_rows, columns, depth = size
    pairs = takes_pairs(x, weight)
    stretch = _DEPTH << pairs
    inputs = scratch + _INPUTS
    for first in range(0, all_rows, _MAX_ROWS):
        rows = min(_MAX_ROWS, all_rows - first)
        tile_rows = -(-rows // -(-rows // _TILE_ROWS))
        rows_per_panel = -(-rows * WIDTH // columns)  # of the next inputs, to prefetch with each
        for done in range(0, max(1, depth), stretch):
            count = min(stretch, depth - done)
            lines = (count + pairs) >> pairs
            next_inputs = part(x, first, done + count)
            next_count = min(stretch, depth - done - count)
            pack(part(x, first, done), rows, count, pairs, inputs, _INPUT_ROW, VECTOR)
            for column in range(0, columns, WIDTH):
                width = min(WIDTH, columns - column)
                row = column // WIDTH * rows_per_panel
                prefetch_rows(next_inputs, row, min(rows, row + rows_per_panel), next_count)
                if transposed:
                    _panel_of_columns(part(weight, column, done), count, width, pairs, scratch)
                else:
                    _panel_of_rows(part(weight, done, column), count, width, pairs, scratch, stretch * weight.stride)
                for row in range(0, rows, tile_rows):
                    source = inputs + row * _INPUT_ROW
                    target = part(sums, first + row, column)
                    _tile(min(tile_rows, rows - row), width, pairs, lines, source, scratch, target, adding or done > 0)
