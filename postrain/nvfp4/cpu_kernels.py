"""A grouped GEMM that decodes its weights on the way, in numba. It needs no compiler on the machine.

A panel of weights, `_DEPTH` deep and two vectors wide, is decoded into the first-level cache, and tiles of rows are
multiplied by it with their sums in registers. Every sum runs along its row in order, so a row's result depends
neither on the other rows nor on the threads. Where bfloat16 inputs meet an instruction for them, each word of the panel
is a pair of neighbours in depth, which halves the multiplications.

The inner steps are vector IR, which LLVM would not find by itself. They share this file with their callers because
numba's cache notices changes to one file only. Memory is passed by address, and strides are in bytes.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, njit, prange, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from postrain.nvfp4.codec import BLOCK, MAGNITUDES

# The bits of a value, which name its format.
FLOAT32 = 32
BFLOAT16 = 16
NVFP4 = 4
FORWARD, INPUT_GRAD, WEIGHT_GRAD = range(3)

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_LANES = 16 if "+avx512f" in _FEATURES else 8
PAIRS = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES  # beside AMX, the instruction is no faster
_TILE_ROWS = 8 if PAIRS else 12 if _LANES == 16 else 6  # as many as LLVM keeps in the vector registers
_VECTOR = 4 * _LANES
_WIDTH = 2 * _LANES
_DEPTH = 128
_PANEL_ROW = 2 * _VECTOR
# A task's inputs and sums stay in the second-level cache.
_TASK_ROWS = 192
_TASK_COLUMNS = 256
# Where a thread's scratch memory has what: the panel, transposed words and scales, the inputs, and the sums.
_WORDS = _DEPTH * _PANEL_ROW
_SCALES = _WORDS + _LANES * _VECTOR
_INPUTS = _SCALES + 2 * _VECTOR
_SUMS = _INPUTS + 4 * _TASK_ROWS * _DEPTH
SCRATCH_BYTES = _SUMS + 4 * _TASK_ROWS * _TASK_COLUMNS

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_INTS = ir.VectorType(_I32, _LANES)
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)
_SIGN = -(2**31)


class _Bfloat(ir.HalfType):
    """llvmlite lacks this type."""

    def __new__(cls) -> "_Bfloat":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _ints(*values: int) -> Any:
    return _INTS(list(values) * (_LANES // len(values)))


class _Builder:
    """llvmlite's builder, with operations on vectors."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def invoke(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def pointer(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.inttoptr(self.add(address, _I64(offset)), kind.as_pointer())

    def get(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.load(self.pointer(kind, address, offset), align=1)

    def put(self, value: Any, address: Any, offset: int = 0) -> None:
        self.store(value, self.pointer(value.type, address, offset), align=1)

    def pick(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))

    def splat(self, value: Any, lanes: int = _LANES) -> Any:
        first = self.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _I32(0))
        return self.pick(first, first, [0] * lanes)

    def _mask(self, count: Any, lanes: int) -> Any:
        numbers = ir.VectorType(_I32, lanes)(list(range(lanes)))
        return self.icmp_signed("<", numbers, self.splat(self.trunc(count, _I32), lanes))

    def get_words(self, address: Any, count: Any, lanes: int = _LANES) -> Any:
        """Reads no more than `count` 32-bit words. The other lanes are 0."""
        kind = ir.VectorType(_I32, lanes)
        arguments = self.pointer(kind, address), _I32(1), self._mask(count, lanes), kind(None)
        return self.invoke(f"llvm.masked.load.v{lanes}i32.p0", kind, *arguments)

    def put_words(self, value: Any, address: Any, count: Any, lanes: int = _LANES) -> None:
        kind = ir.VectorType(_I32, lanes)
        arguments = self.bitcast(value, kind), self.pointer(kind, address), _I32(1), self._mask(count, lanes)
        self.invoke(f"llvm.masked.store.v{lanes}i32.p0", ir.VoidType(), *arguments)

    def get_halves(self, address: Any, count: Any) -> Any:
        """Up to a vector of bfloat16 values, as the bits of float32."""
        halves = self.get_words(address, self.ashr(count, _I64(1)), _LANES // 2)
        return self.shl(self.zext(self.bitcast(halves, ir.VectorType(_I16, _LANES)), _INTS), _ints(16))

    def pair(self, first: Any, second: Any) -> Any:
        """Of float32 values that bfloat16 holds exactly."""
        return self.or_(self.lshr(self.bitcast(first, _INTS), _ints(16)), self.bitcast(second, _INTS))

    def add_product(self, left: Any, right: Any, total: Any, pairs: bool) -> Any:
        if not pairs:
            return self.invoke(f"llvm.fmuladd.v{_LANES}f32", _FLOATS, left, right, total)
        halves = (self.bitcast(each, ir.VectorType(_Bfloat(), 2 * _LANES)) for each in (left, right))
        return self.invoke("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *halves)

    def block(self, codes: Any, scale: Any, first: int) -> Any:
        """A vector of one block's values."""
        sizes = [(8 + bits % 8) * 2.0 ** (bits // 8 - 10) if bits >= 8 else bits * 2.0**-9 for bits in range(128)]
        values = ir.ArrayType(ir.FloatType(), 256)(sizes + [-size for size in sizes])
        table = self.module.globals.get("e4m3") or cgutils.global_constant(self.module, "e4m3", values)
        scales = self.splat(self.load(self.gep(table, [_I64(0), self.zext(self.get(_I8, scale), _I64)])))
        words = self.get(ir.VectorType(_I32, 2), codes)
        spread = self.pick(words, words, [(first + lane) // 8 for lane in range(_LANES)])
        return self.e2m1(self.lshr(spread, _ints(*range(0, 32, 4))), scales)

    def e4m3(self, bits: Any) -> Any:
        """Of each lane's lowest byte."""
        size = self.and_(bits, _ints(127))
        normal = self.add(self.shl(size, _ints(20)), _ints(120 << 23))
        subnormal = self.bitcast(self.fmul(self.sitofp(size, _FLOATS), _FLOATS([2.0**-9] * _LANES)), _INTS)
        value = self.select(self.icmp_signed("<", size, _ints(8)), subnormal, normal)
        return self.bitcast(self.or_(value, self.and_(self.shl(bits, _ints(24)), _ints(_SIGN))), _FLOATS)

    def e2m1(self, bits: Any, scales: Any) -> Any:
        """Of each lane's lowest four bits, times its scale. The lookup is one permute instruction."""
        table = _FLOATS([*MAGNITUDES, *(-size for size in MAGNITUDES)][:_LANES])
        if _LANES == 16:
            return self.fmul(self.invoke("llvm.x86.avx512.permvar.sf.512", _FLOATS, table, bits), scales)
        indices = self.and_(bits, _ints(7))
        sizes = _FLOATS(ir.Undefined)
        for lane in map(_I32, range(_LANES)):
            sizes = self.insert_element(sizes, self.extract_element(table, self.extract_element(indices, lane)), lane)
        signs = self.and_(self.shl(bits, _ints(28)), _ints(_SIGN))
        return self.bitcast(self.xor(self.bitcast(self.fmul(sizes, scales), _INTS), signs), _FLOATS)


def _step(emit: Callable[..., Any]) -> Any:
    """Makes `emit(builder, *integers)` a function that numba inlines."""

    @intrinsic
    def step(_typing: Any, *given: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = zip(cgutils.unpack_tuple(builder, arguments[0]), given, strict=True)
            return emit(_Builder(builder), *(context.cast(builder, *pair, types.intp) for pair in values)) or _I64(0)

        return types.intp(types.StarArgTuple.from_types(given)), generate

    return step


@_step
def _next_ticket(b: _Builder, counter: Any) -> Any:
    return b.atomic_rmw("add", b.pointer(_I64, counter), _I64(1), "monotonic")


@_step
def _prefetch(b: _Builder, address: Any) -> None:
    b.invoke("llvm.prefetch.p0", ir.VoidType(), b.pointer(_I8, address), _I32(0), _I32(2), _I32(1))


@_step
def _copy_byte(b: _Builder, source: Any, target: Any) -> None:
    b.put(b.get(_I8, source), target)


@_step
def _copy_word(b: _Builder, source: Any, target: Any) -> None:
    b.put(b.get(_I32, source), target)


@_step
def _widen(b: _Builder, source: Any, bits: Any, count: Any, target: Any) -> None:
    """Up to a vector of plain values, as float32."""
    with b.if_else(b.icmp_signed("==", bits, _I64(FLOAT32))) as (wide, narrow):
        with wide:
            b.put(b.get_words(source, count), target)
        with narrow:
            b.put(b.get_halves(source, count), target)


@_step
def _narrow(b: _Builder, source: Any, scale: Any, bits: Any, count: Any, target: Any) -> None:
    """Up to a vector of float32 values, times the one at `scale`, rounded to the target's format."""
    values = b.fmul(b.get(_FLOATS, source), b.splat(b.get(ir.FloatType(), scale)))
    with b.if_else(b.icmp_signed("==", bits, _I64(FLOAT32))) as (wide, narrow):
        with wide:
            b.put_words(values, target, count)
        with narrow:
            exact = b.bitcast(values, _INTS)
            rounded = b.add(b.add(exact, _ints(0x7FFF)), b.and_(b.lshr(exact, _ints(16)), _ints(1)))
            rounded = b.select(b.fcmp_unordered("uno", values, values), _ints(0x7FC00000), rounded)
            halves = b.trunc(b.lshr(rounded, _ints(16)), ir.VectorType(_I16, _LANES))
            b.put_words(halves, target, b.ashr(count, _I64(1)), _LANES // 2)


@_step
def _decode_block(b: _Builder, codes: Any, scale: Any, target: Any) -> None:
    """One block, as float32."""
    for first in range(0, BLOCK, _LANES):
        b.put(b.block(codes, scale, first), target, 4 * first)


@_step
def _pair_blocks(b: _Builder, codes: Any, scale: Any, stride: Any, target: Any) -> None:
    """A block and the one in the next row."""
    below = b.add(codes, stride), b.add(scale, b.ashr(stride, _I64(3)))
    b.put(b.pair(b.block(codes, scale, 0), b.block(*below, 0)), target)


@_step
def _pair_halves(b: _Builder, source: Any, stride: Any, count: Any, target: Any) -> None:
    b.put(b.pair(b.get_halves(source, count), b.get_halves(b.add(source, stride), count)), target)


@_step
def _transpose(b: _Builder, source: Any, stride: Any, rows: Any, words: Any, target: Any, target_stride: Any) -> None:
    """A square of 32-bit words. If it has fewer `rows`, the last one repeats."""
    vectors = []
    for row in map(_I64, range(1, _LANES + 1)):
        vectors.append(b.get_words(source, words))
        source = b.add(source, b.select(b.icmp_signed("<", row, rows), stride, _I64(0)))
    distance = 1
    while distance < _LANES:  # swaps the off-diagonal blocks of ever larger squares
        low = [_LANES + lane - distance if lane & distance else lane for lane in range(_LANES)]
        high = [lane + distance for lane in low]
        for row in (row for row in range(_LANES) if not row & distance):
            pair = vectors[row], vectors[row + distance]
            vectors[row] = b.pick(*pair, low)
            vectors[row + distance] = b.pick(*pair, high)
        distance *= 2
    for row, vector in enumerate(vectors):
        b.put(vector, b.add(target, b.mul(_I64(row), target_stride)))


@_step
def _spread_halves(b: _Builder, words: Any, target: Any) -> None:
    """A transposed word of bfloat16 values becomes two rows of the panel."""
    pairs = b.get(_INTS, words)
    b.put(b.shl(pairs, _ints(16)), target)
    b.put(b.and_(pairs, _ints(-1 << 16)), target, _PANEL_ROW)


@_step
def _spread_block(b: _Builder, words: Any, scale_words: Any, scale_bit: Any, pairs: Any, target: Any) -> None:
    """Two transposed words of codes become a block of the panel's rows."""
    scales = b.e4m3(b.lshr(b.get(_INTS, scale_words), b.splat(b.trunc(scale_bit, _I32))))
    both = [b.get(_INTS, words, word * _VECTOR) for word in range(2)]
    rows = [b.e2m1(b.lshr(both[row // 8], _ints(4 * (row % 8))), scales) for row in range(BLOCK)]
    with b.if_else(b.icmp_signed(">", pairs, _I64(0))) as branches:
        for branch, paired in zip(branches, (True, False), strict=True):
            with branch:
                for row, values in enumerate(map(b.pair, rows[::2], rows[1::2]) if paired else rows):
                    b.put(values, target, row * _PANEL_ROW)


def _emit_tile(b: _Builder, rows: int, vectors: int, pairs: bool, *operands: Any) -> None:
    inputs, panel, depth, sums, done = operands
    places = [(row, vector) for row in range(rows) for vector in range(vectors)]
    totals = {place: cgutils.alloca_once_value(b, _FLOATS(None)) for place in places}
    with b.if_then(b.icmp_signed(">", done, _I64(0))):
        for (row, vector), total in totals.items():
            b.store(b.get(_FLOATS, sums, row * _PANEL_ROW + vector * _VECTOR), total)
    with cgutils.for_range(b, depth) as loop:
        line = b.add(panel, b.mul(loop.index, _I64(_PANEL_ROW)))
        column = b.add(inputs, b.mul(loop.index, _I64(4)))
        weights = [b.get(_FLOATS, line, vector * _VECTOR) for vector in range(vectors)]
        for (row, vector), total in totals.items():
            value = b.splat(b.get(ir.FloatType(), column, 4 * _DEPTH * row))
            b.store(b.add_product(value, weights[vector], b.load(total), pairs), total)
    for (row, vector), total in totals.items():
        b.put(b.load(total), sums, row * _PANEL_ROW + vector * _VECTOR)


@_step
def _multiply_tile(b: _Builder, rows: Any, columns: Any, pairs: Any, *operands: Any) -> None:
    """`sums` = `inputs @ panel`, added to what they were if some of the depth is `done`."""
    end = b.append_basic_block()
    wide = b.zext(b.icmp_signed(">", columns, _I64(_LANES)), _I64)
    switch = b.switch(b.add(b.shl(rows, _I64(2)), b.add(b.shl(pairs, _I64(1)), wide)), end)
    for count, paired, vectors in product(range(1, _TILE_ROWS + 1), range(1 + PAIRS), (1, 2)):
        switch.add_case(_I64(4 * count + 2 * paired + vectors - 1), block := b.append_basic_block())
        b.position_at_end(block)
        _emit_tile(b, count, vectors, bool(paired), *operands)
        b.branch(end)
    b.position_at_end(end)


@njit(inline="always")
def _panel_of_row_pairs(matrix: Any, depth: int, columns: int, panel: int) -> None:
    values, scales, bits, stride = matrix
    for row in range(0, depth, 2):
        source = values + row * stride
        scale = scales + (row * stride >> 3)
        target = panel + row // 2 * _PANEL_ROW
        for ahead in (2 * _DEPTH, 2 * _DEPTH + 1):
            _prefetch(source + ahead * stride)
            _prefetch(scale + (ahead * stride >> 3))
        if bits == NVFP4:
            _pair_blocks(source, scale, stride, target)
            if columns > BLOCK:
                _pair_blocks(source + 8, scale + 1, stride, target + _VECTOR)
        else:
            _pair_halves(source, stride, columns, target)
            _pair_halves(source + 2 * _LANES, stride, columns - _LANES, target + _VECTOR)


@njit(inline="always")
def _panel_of_rows(matrix: Any, depth: int, columns: int, panel: int) -> None:
    """From `depth` rows of a matrix."""
    values, scales, bits, stride = matrix
    for row in range(depth):
        source = values + row * stride
        target = panel + row * _PANEL_ROW
        _prefetch(source + _DEPTH * stride)
        if bits == NVFP4:
            scale = scales + (row * stride >> 3)
            _prefetch(scale + _DEPTH // 8 * stride)
            _decode_block(source, scale, target)
            if columns > BLOCK:
                _decode_block(source + 8, scale + 1, target + 4 * BLOCK)
        else:
            _widen(source, bits, columns, target)
            _widen(source + _LANES * bits // 8, bits, columns - _LANES, target + _VECTOR)


@njit(inline="always")
def _panel_of_columns(matrix: Any, start: int, depth: int, columns: int, pairs: int, scratch: int) -> None:
    """From `depth` columns of a matrix, after the `start` that the panel has already."""
    values, scales, bits, stride = matrix
    values = values + (start * bits >> 3)
    scales = scales + start // BLOCK
    rest = scratch + start // 2 * _PANEL_ROW
    words = depth * bits >> 5
    transposed = scratch + _WORDS
    scale_words = scratch + _SCALES
    for first in range(0, columns, _LANES):
        rows = min(_LANES, columns - first)
        source = values + first * stride
        panel = rest + 4 * first
        for row in range(rows if bits == NVFP4 else 0):
            scale = scales + ((first + row) * stride >> 3)
            _prefetch(scale + _WIDTH // 8 * stride)
            if depth == _DEPTH:
                _copy_word(scale, scale_words + 4 * row)
                _copy_word(scale + 4, scale_words + _VECTOR + 4 * row)
            else:
                for block in range(depth // BLOCK):
                    _copy_byte(scale + block, scale_words + block // 4 * _VECTOR + 4 * row + block % 4)
        for word in range(0, words, _LANES):
            count = min(_LANES, words - word)
            for row in range(rows):
                _prefetch(source + (_WIDTH + row) * stride + 4 * word)
            plain = bits == FLOAT32 or (bits == BFLOAT16 and pairs == 1)
            target = panel + word * _PANEL_ROW if plain else transposed
            _transpose(source + 4 * word, stride, rows, count, target, _PANEL_ROW if plain else _VECTOR)
            for i in range(count if bits == BFLOAT16 and not plain else 0):
                _spread_halves(transposed + i * _VECTOR, panel + 2 * (word + i) * _PANEL_ROW)
            for i in range(count // 2 if bits == NVFP4 else 0):
                block = word // 2 + i
                scale = scale_words + block // 4 * _VECTOR
                target = panel + (block * BLOCK * _PANEL_ROW >> pairs)
                _spread_block(transposed + 2 * i * _VECTOR, scale, block % 4 * 8, pairs, target)


@njit(cache=True)
def _task(x: Any, weight: Any, out: Any, size: Any, transpose: bool, scratch: int) -> None:
    """Each matrix is (address, bits, stride). `weight` adds the address of its block scales, `out` that of a factor."""
    rows, columns, whole_depth = size
    inputs = scratch + _INPUTS
    sums = scratch + _SUMS
    tiles = -(-rows // _TILE_ROWS)
    tile_rows = -(-rows // tiles)
    pairs = 1 if PAIRS and x[1] == BFLOAT16 and weight[1] != FLOAT32 else 0
    for done in range(0, max(1, whole_depth), _DEPTH << pairs):
        depth = min(_DEPTH << pairs, whole_depth - done)
        words = depth >> pairs
        for row in range(rows):
            for i in range(0, words, _LANES):
                source = x[0] + row * x[2] + ((done + (i << pairs)) * x[1] >> 3)
                _prefetch(source + _DEPTH // 8 * (x[1] << pairs))
                _widen(source, x[1] << pairs, words - i, inputs + 4 * (row * _DEPTH + i))
        for column in range(0, columns, _WIDTH):
            width = min(_WIDTH, columns - column)
            at = (
                column * weight[2] + (done * weight[1] >> 3)
                if transpose
                else done * weight[2] + (column * weight[1] >> 3)
            )
            matrix = weight[0] + at, weight[3] + (at >> 3), weight[1], weight[2]
            if transpose:
                for part in range(0, depth, _DEPTH):
                    _panel_of_columns(matrix, part, min(_DEPTH, depth - part), width, pairs, scratch)
            elif pairs:
                _panel_of_row_pairs(matrix, depth, width, scratch)
            else:
                _panel_of_rows(matrix, depth, width, scratch)
            for row in range(0, rows, tile_rows):
                tile = sums + 4 * column * rows + row * _PANEL_ROW
                count = min(tile_rows, rows - row)
                _multiply_tile(count, width, pairs, inputs + 4 * _DEPTH * row, scratch, words, tile, done)
    for row in range(rows):
        for column in range(0, columns, _LANES):
            source = sums + 4 * (column - column % _WIDTH) * rows + row * _PANEL_ROW + 4 * (column % _WIDTH)
            _narrow(source, out[3], out[1], columns - column, out[0] + row * out[2] + (column * out[1] >> 3))


@njit(parallel=True, cache=True)
def multiply(mode: int, x: Any, weight: Any, out: Any, size: Any, bounds: Any, scratch: int, threads: int) -> None:
    """For each group of `bounds`, `out` = `x @ weight.T` (FORWARD) or `x @ weight` (the others), times a factor.

    The matrices are as for `_task`, and `size` is (rows, columns, depth). The groups divide the rows, and each has its
    own weight and factor. With WEIGHT_GRAD they divide the depth instead, and each has its own `out`.
    """
    tickets = np.zeros(1, np.int64)
    for thread in prange(threads):
        task = 0
        ticket = _next_ticket(tickets.ctypes.data)
        for group in range(len(bounds)):
            start = bounds[group, 0]
            end = bounds[group, 1]
            if mode == WEIGHT_GRAD:
                rows = size[0]
                depth = end - start
                factor = out[3]
                x_at = start * x[1] >> 3
                weight_at = start * weight[2]
                out_at = group * rows * out[2]
            else:
                rows = end - start
                depth = size[2]
                factor = out[3] + 4 * group * (weight[1] == NVFP4)
                height = size[1] if mode == FORWARD else depth
                x_at = start * x[2]
                weight_at = group * height * weight[2]
                out_at = start * out[2]
            step = -(-rows // -(-rows // _TASK_ROWS)) if rows else 1
            for row in range(0, rows, step):
                for column in range(0, size[1], _TASK_COLUMNS):
                    if task == ticket:
                        at = weight_at + (column * weight[2] if mode == FORWARD else column * weight[1] >> 3)
                        _task(
                            (x[0] + x_at + row * x[2], x[1], x[2]),
                            (weight[0] + at, weight[1], weight[2], weight[3] + (at >> 3)),
                            (out[0] + out_at + row * out[2] + (column * out[1] >> 3), out[1], out[2], factor),
                            (min(step, rows - row), min(_TASK_COLUMNS, size[1] - column), depth),
                            mode == FORWARD,
                            scratch + np.intp(thread) * SCRATCH_BYTES,
                        )
                        ticket = _next_ticket(tickets.ctypes.data)
                    task += 1
    tickets[0] = 0  # keeps the counter alive until here


@njit(parallel=True, cache=True)
def decode(codes: int, scales: int, blocks: int, out: int, bits: int, one: int, scratch: int, threads: int) -> None:
    """`out` = code * block scale. That has at most six significant bits, so bfloat16 holds it exactly."""
    share = -(-blocks // threads)
    for thread in prange(threads):
        number: Any = np.intp(thread)
        first = number * share
        decoded = scratch + number * SCRATCH_BYTES
        for block in range(first, min(first + share, blocks)):
            _decode_block(codes + 8 * block, scales + block, decoded)
            for i in range(0, BLOCK, _LANES):
                _narrow(decoded + 4 * i, one, bits, _LANES, out + ((BLOCK * block + i) * bits >> 3))
