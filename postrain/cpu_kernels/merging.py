"""Adds an adapter's change to a matrix and rounds the sum, a row at a time. `postrain.export.rounding` calls it."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from postrain.cpu_kernels.floats import F32, dot, floats, halves, octets, scale_row, words
from postrain.cpu_kernels.launch import Kernel, compiled, next_task, reader, take_scratch
from postrain.cpu_kernels.matrices import FLOAT32, Matrix, part, read_row, write_row
from postrain.cpu_kernels.panel_product import SCRATCH_BYTES, panel_product
from postrain.cpu_kernels.vectors import I32, I64, Builder, inlined, repeated

TO_BFLOAT16, BLOCK_MAXIMA, TO_CODES = range(3)
_BLOCK = 16
_EXPONENT_OF_FIRST_NORMAL = 127 - 6  # of E4M3, as float32 stores it
_TASK_ROWS = 24
_OTHER_BUFFERS = 4  # beside the change of each of a task's rows


class _Job(NamedTuple):
    """The change is `b @ a`. All matrices but `weight`, `out` and `block_scales` are float32."""

    operation: int
    rows: int
    columns: int
    buffer_bytes: int
    weight: Matrix
    weight_scale: float
    rank: int
    a: Matrix
    b: Matrix
    out: Matrix
    sums: Matrix  # for each row: the change squared, its product with the written change, and their difference squared
    maxima: Matrix  # which `BLOCK_MAXIMA` has written
    block_scales: Matrix  # of the codes that are written, as is
    global_scale: float


class _Row(NamedTuple):
    """The addresses of a thread's buffers."""

    before: int
    change: int
    after: int
    scales: int
    codes: int


_read_job = reader(_Job)


@compiled
def _read_changed(job: _Job, number: int, row: _Row) -> None:
    read_row(job.weight, number, job.columns, row.before)
    scale_row(row.before, job.columns, F32(job.weight_scale))
    before = floats(row.before)
    change = floats(row.change)
    after = floats(row.after)
    for i in range(job.columns):
        after[i] = before[i] + change[i]


@compiled
def _measure(job: _Job, number: int, row: _Row) -> None:
    """Writes the row's sums, given its rounded values in `after`."""
    before = floats(row.before)
    change = floats(row.change)
    after = floats(row.after)
    for i in range(job.columns):
        after[i] -= before[i]  # the written change
        before[i] = after[i] - change[i]  # its error
    sums = floats(part(job.sums, number, 0).address)
    sums[0] = dot(row.change, row.change, job.columns)
    sums[1] = dot(row.after, row.change, job.columns)
    sums[2] = dot(row.before, row.before, job.columns)


@inlined
def _largest_magnitude(b: Builder, address: Any) -> Any:
    """Returns the bits of a block's largest magnitude. Without their signs, floats are ordered as their bits are."""
    kind = ir.VectorType(I32, _BLOCK)
    magnitudes = b.and_(b.get(kind, address), repeated(kind, 0x7FFFFFFF))
    return b.zext(b.invoke(f"llvm.vector.reduce.umax.v{_BLOCK}i32", I32, magnitudes), I64)


@compiled
def _block_maxima(job: _Job, number: int, row: _Row) -> None:
    out = words(part(job.out, number, 0).address)
    for block in range(job.columns // _BLOCK):
        out[block] = _largest_magnitude(row.after + 4 * _BLOCK * block)


@compiled
def _round_scales(job: _Job, number: int, target: int) -> None:
    """Does what `postrain.nvfp4.codec.block_scales_for` does for a row, and puts the scales at `target` as float32."""
    maxima = floats(part(job.maxima, number, 0).address)
    out = octets(part(job.block_scales, number, 0).address)
    scales = floats(target)
    bits = words(target)
    for block in range(job.columns // _BLOCK):
        ideal = maxima[block] / (F32(6) * F32(job.global_scale))
        scale = F32(1) if ideal == 0 else min(max(ideal, F32(2**-9)), F32(448))
        scales[block] = max(scale, F32(2**-6))  # below that, E4M3's steps stay as they are
        exponent = bits[block] >> 23
        bits[block] = exponent - 3 << 23
        step = scales[block]
        steps = np.rint(scale / step)
        scales[block] = steps * step
        out[block] = 8 * (exponent - _EXPONENT_OF_FIRST_NORMAL) + np.int32(steps)


@compiled
def _to_codes(job: _Job, number: int, row: _Row) -> None:
    global_scale = F32(job.global_scale)
    _round_scales(job, number, row.codes)
    block_scales = floats(row.codes)
    scales = floats(row.scales)
    for block in range(job.columns // _BLOCK):
        scale = block_scales[block]
        for i in range(_BLOCK):
            scales[_BLOCK * block + i] = scale
    after = floats(row.after)
    codes = octets(row.codes)
    for i in range(job.columns):  # `postrain.nvfp4.codec.quantize` explains the steps
        scaled = after[i] / (scales[i] * global_scale)
        size = abs(scaled)
        half_steps = np.rint(min(size, F32(2)) * F32(2))
        ones = np.rint(min(max(size, F32(2)), F32(4)) - F32(2))
        twos = np.rint(min(max(size, F32(4)), F32(6)) / F32(2) - F32(2))
        codes[i] = np.int32(half_steps + ones + twos) + (8 if scaled < 0 else 0)
        after[i] = np.copysign(half_steps / F32(2) + ones + twos * F32(2), scaled) * scales[i] * global_scale
    pairs = halves(row.codes)
    out = octets(part(job.out, number, 0).address)
    for i in range(job.columns // 2):
        out[i] = pairs[i] | pairs[i] >> 4


def _merge(block: int) -> None:
    scratch = take_scratch(block)
    job = _read_job(block, 0)
    size = job.buffer_bytes
    start = scratch + SCRATCH_BYTES
    changes = Matrix(start + _OTHER_BUFFERS * size, FLOAT32, size, 0)
    first = _TASK_ROWS * next_task(block)
    while first < job.rows:
        rows = min(_TASK_ROWS, job.rows - first)
        panel_product(part(job.b, first, 0), job.a, changes, (rows, job.columns, job.rank), False, False, scratch)
        for number in range(first, first + rows):
            change = part(changes, number - first, 0).address
            row = _Row(start, change, start + size, start + 2 * size, start + 3 * size)
            _read_changed(job, number, row)
            if job.operation == BLOCK_MAXIMA:
                _block_maxima(job, number, row)
                continue
            if job.operation == TO_CODES:
                _to_codes(job, number, row)
            else:
                write_row(row.after, job.columns, job.out, number, 0)
                read_row(job.out, number, job.columns, row.after)
            _measure(job, number, row)
        first = _TASK_ROWS * next_task(block)


MERGE = Kernel(_merge, _Job)


def scratch_bytes(buffer_bytes: int) -> int:
    return SCRATCH_BYTES + (_OTHER_BUFFERS + _TASK_ROWS) * buffer_bytes
