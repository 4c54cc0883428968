"""Attention's two products for a single token, straight from the rows of a KV cache.

With so few queries, gathering and packing the keys would take longer than multiplying by them. The sums run in the same
order as `panel_product`'s, so a token gets the same bits when it is decoded as in a prefill.
"""

from typing import Any

from postrain.cpu_kernels.matrices import FLOAT32, Reader, readers, whole_and_rest
from postrain.cpu_kernels.vectors import FLOATS, I64, LANES, VECTOR, Builder, inlined, transposed


def _row(reader: Reader, places: Any, number: Any, count: Any) -> Reader:
    """Returns a reader of the row at `places[number]`. A number past the `count` of places gives the last."""
    b = reader.b
    number = b.select(b.below(number, count), number, b.at(count, -1))
    return reader.row(b.get(I64, b.at(places, number, 8)))


def _prefetch(row: Reader, index: Any, offset: Any) -> None:
    b = row.b
    b.prefetch(b.at(b.at(row.matrix.address, offset), index, row.values * row.bits // 8))


@inlined
def add_scores(b: Builder, queries: Any, keys: Any, scores: Any, places: Any, *sizes: Any) -> None:
    """Adds `queries @ keys[places].T` to the float32 `scores`, in whole vectors. The queries are packed operands.

    `sizes` are the numbers of queries, of places and of a key's values. The last says how many bytes after each key to
    prefetch.
    """
    rows, count, width, ahead = sizes
    for reader in readers(b, keys, b.zext(b.below(queries.bits, FLOAT32), I64)):
        with b.loop(b.udiv(b.at(count, LANES - 1), I64(LANES))) as block:
            for index, rest in whole_and_rest(b, width, reader.values):
                vectors = []
                for lane in range(LANES):
                    key = _row(reader, places, b.at(I64(lane), block, LANES), count)
                    _prefetch(key, index, ahead)
                    vectors.append(key.vector(index, rest))
                lines = transposed(b, vectors)
                with b.loop(rows) as row:
                    query = b.pointer(b.at(b.at(queries.address, row, queries.stride), index, VECTOR))
                    target = b.at(b.at(scores.address, row, scores.stride), block, VECTOR)
                    total = b.get(FLOATS, target)
                    for word, line in enumerate(lines):
                        value = b.splat(b.get(FLOATS.element, b.at(query, word, 4)))
                        total = b.add_product(value, line, total, reader.pairs)
                    b.put(total, target)


_KEYS_AT_ONCE = 4  # whose products are added to a sum while it is in a register


@inlined
def add_values(b: Builder, weights: Any, values: Any, sums: Any, places: Any, *sizes: Any) -> None:
    """Adds `weights @ values[places]` to `sums`, in whole vectors. Both are float32. `sizes` are as above."""
    rows, count, width, ahead = sizes
    blocks = b.udiv(count, I64(_KEYS_AT_ONCE))
    stretches = (
        (I64(0), blocks, _KEYS_AT_ONCE),
        (b.mul(blocks, I64(_KEYS_AT_ONCE)), b.urem(count, I64(_KEYS_AT_ONCE)), 1),
    )
    for reader in readers(b, values, I64(0)):
        for start, turns, step in stretches:
            with b.loop(turns) as turn:
                first = b.at(start, turn, step)
                sources = [_row(reader, places, b.at(first, number), count) for number in range(step)]
                for index, rest in whole_and_rest(b, width, LANES):
                    for source in sources:
                        _prefetch(source, index, ahead)
                    vectors = [source.vector(index, rest) for source in sources]
                    with b.loop(rows) as row:
                        own = b.pointer(b.at(b.at(weights.address, row, weights.stride), first, 4))
                        target = b.at(b.at(sums.address, row, sums.stride), index, VECTOR)
                        total = b.get(FLOATS, target)
                        for number, vector in enumerate(vectors):
                            weight = b.splat(b.get(FLOATS.element, b.at(own, number, 4)))
                            total = b.add_product(weight, vector, total, pairs=False)
                        b.put(total, target)
