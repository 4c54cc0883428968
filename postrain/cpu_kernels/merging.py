"""Adds an adapter's change to a matrix and rounds the sum, a row at a time. `postrain.export.rounding` calls it."""

from typing import NamedTuple

import numpy as np

from postrain.cpu_kernels.floats import F32, dot, floats, halves, maximum, octets, scale_row
from postrain.cpu_kernels.launch import Kernel, compiled, next_task, reader, take_scratch
from postrain.cpu_kernels.matrices import FLOAT32, Matrix, part, read_row, write_row
from postrain.cpu_kernels.panel_product import SCRATCH_BYTES, panel_product

TO_BFLOAT16, BLOCK_MAXIMA, TO_CODES = range(3)
_BLOCK = 16
_TASK_ROWS = 24
_OTHER_BUFFERS = 4  # beside the change of each of a task's rows


class _Job(NamedTuple):
    """The change is `b @ a`. All matrices but `weight` and `out` are float32."""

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


@compiled
def _block_maxima(job: _Job, number: int, row: _Row) -> None:
    after = floats(row.after)
    for i in range(job.columns):
        after[i] = abs(after[i])
    out = floats(part(job.out, number, 0).address)
    for block in range(job.columns // _BLOCK):
        out[block] = maximum(row.after + 4 * _BLOCK * block, _BLOCK)


@compiled
def _to_codes(job: _Job, number: int, row: _Row) -> None:
    global_scale = F32(job.global_scale)
    block_scales = floats(part(job.block_scales, number, 0).address)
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
