"""The kernel behind `rowwise.py`, whose functions say what each operation does and which matrices it takes.

An operation reads a row of its matrices into buffers as float32, computes there, and rounds the result once.
"""

from typing import Any, NamedTuple

import numpy as np

from postrain.cpu_kernels.floats import F32, dot, doubles, exp, floats, longs, maximum, total, zero_row
from postrain.cpu_kernels.launch import Kernel, compiled, next_task, reader, take_scratch
from postrain.cpu_kernels.matrices import FLOAT32, Matrix, part, read_row, write_row

DECODE, SUM_ROWS, ROTATE, STORE, DRAW = range(5)
RMS_NORM, RMS_NORM_BACKWARD, SWIGLU, SWIGLU_BACKWARD, LOGPROBS, LOGPROBS_BACKWARD = range(5, 11)
BUFFERS = 3
_FEWEST_TASKS = 32  # if there are that many rows
_MOST_TASK_ROWS = 128  # the processor prefetches a long task's rows better
_RUN = 128  # probabilities that a draw adds up in float32 at a time
_Buffers = tuple[int, int, int]  # their addresses


class _Matrices(NamedTuple):
    first: Matrix
    second: Matrix
    third: Matrix
    fourth: Matrix
    fifth: Matrix
    sixth: Matrix


class _Job(NamedTuple):
    """The arguments of any operation. What `option` and `number` mean depends on it."""

    operation: int
    rows: int
    columns: int
    buffer_bytes: int
    option: int
    number: float
    matrices: _Matrices


MATRICES = len(_Matrices._fields)
_read_job = reader(_Job)


@compiled
def _float_row(matrix: Matrix, row: int) -> Any:
    return floats(part(matrix, row, 0).address)


@compiled
def _read_norm(job: _Job, row: int, buffers: _Buffers) -> Any:
    """Reads the input and the weight into the first two buffers, and returns the inverse of the root mean square."""
    zero_centered = job.option
    eps = F32(job.number)
    read_row(job.matrices.first, row, job.columns, buffers[0])
    read_row(job.matrices.second, 0, job.columns, buffers[1])
    weight = floats(buffers[1])
    for i in range(job.columns if zero_centered else 0):
        weight[i] += F32(1)
    return F32(1) / np.sqrt(dot(buffers[0], buffers[0], job.columns) / F32(job.columns) + eps)


@compiled
def _rms_norm(job: _Job, row: int, buffers: _Buffers) -> None:
    _, _, out, _, _, _ = job.matrices
    inverse = _read_norm(job, row, buffers)
    x = floats(buffers[0])
    weight = floats(buffers[1])
    for i in range(job.columns):
        x[i] = x[i] * inverse * weight[i]
    write_row(buffers[0], job.columns, out, row, 0)


@compiled
def _rms_norm_backward(job: _Job, row: int, buffers: _Buffers) -> None:
    _, _, of_out, of_x, _, _ = job.matrices
    inverse = _read_norm(job, row, buffers)
    read_row(of_out, row, job.columns, buffers[2])
    x = floats(buffers[0])
    weight = floats(buffers[1])
    grad = floats(buffers[2])
    for i in range(job.columns):
        grad[i] *= weight[i]
    along_x = dot(buffers[0], buffers[2], job.columns) * inverse * inverse / F32(job.columns)
    for i in range(job.columns):
        grad[i] = (grad[i] - along_x * x[i]) * inverse
    write_row(buffers[2], job.columns, of_x, row, 0)


@compiled
def _read_swiglu(job: _Job, row: int, buffers: _Buffers) -> Any:
    """Reads the gate and the up projection into the first two buffers, and returns the row's weight."""
    gate, up, weights, _, _, _ = job.matrices
    read_row(gate, row, job.columns, buffers[0])
    read_row(up, row, job.columns, buffers[1])
    return _float_row(weights, row)[0]


@compiled
def _swiglu(job: _Job, row: int, buffers: _Buffers) -> None:
    _, _, _, out, _, _ = job.matrices
    weight = _read_swiglu(job, row, buffers)
    gate = floats(buffers[0])
    up = floats(buffers[1])
    for i in range(job.columns):
        up[i] = gate[i] / (F32(1) + exp(-gate[i])) * up[i] * weight
    write_row(buffers[1], job.columns, out, row, 0)


@compiled
def _swiglu_backward(job: _Job, row: int, buffers: _Buffers) -> None:
    _, _, _, of_out, of_gate, of_up = job.matrices
    of_weights = floats(job.option)
    weight = _read_swiglu(job, row, buffers)
    read_row(of_out, row, job.columns, buffers[2])
    gate = floats(buffers[0])
    up = floats(buffers[1])
    grad = floats(buffers[2])
    for i in range(job.columns):  # the gradients of gate and up, if the weight were 1
        sigmoid = F32(1) / (F32(1) + exp(-gate[i]))
        silu = gate[i] * sigmoid
        gate[i] = grad[i] * up[i] * (sigmoid + silu * (F32(1) - sigmoid))
        grad[i] *= silu
    of_weights[row] = dot(buffers[1], buffers[2], job.columns)
    for i in range(job.columns):
        gate[i] *= weight
        grad[i] *= weight
    write_row(buffers[0], job.columns, of_gate, row, 0)
    write_row(buffers[2], job.columns, of_up, row, 0)


@compiled
def _sum_rows(job: _Job, row: int, buffers: _Buffers) -> None:
    source, all_places, out, _, _, _ = job.matrices
    places = longs(part(all_places, row, 0).address)
    zero_row(buffers[0], job.columns)
    for i in range(job.option):
        if places[i] >= 0:
            read_row(source, places[i], job.columns, buffers[1])
            write_row(buffers[1], job.columns, Matrix(buffers[0], FLOAT32, 0, 0), 0, 1)
    write_row(buffers[0], job.columns, out, row, 0)


@compiled
def _rotate(job: _Job, row: int, buffers: _Buffers) -> None:
    x, cos_sin, _, _, _, _ = job.matrices
    head_dim = job.option
    half = int(job.number) // 2
    read_row(x, row, job.columns, buffers[0])
    read_row(cos_sin, row, 2 * half, buffers[1])
    zero_row(buffers[2], job.columns)
    cos = floats(buffers[1])
    sin = floats(buffers[1] + 4 * half)
    for head in range(0, job.columns, head_dim):
        values = floats(buffers[0] + 4 * head)
        crossed = floats(buffers[2] + 4 * head)
        for i in range(half):
            crossed[i] = -values[half + i] * sin[i]
            crossed[half + i] = values[i] * sin[i]
            values[i] *= cos[i]
            values[half + i] *= cos[i]
    write_row(buffers[2], job.columns, x, row, 0)  # rounds the products with the sines
    read_row(x, row, job.columns, buffers[2])
    write_row(buffers[0], job.columns, x, row, 0)
    write_row(buffers[2], job.columns, x, row, 1)


@compiled
def _store(job: _Job, row: int, buffers: _Buffers) -> None:
    keys, values, places, cache, _, _ = job.matrices
    block_size = job.option
    heads = int(job.number)
    width = job.columns // heads
    place = longs(places.address)[row]
    for head in range(heads if place >= 0 else 0):
        target = (place // block_size * heads + head) * block_size + place % block_size
        read_row(part(keys, 0, head * width), row, width, buffers[0])
        write_row(buffers[0], width, cache, target, 0)
        read_row(part(values, 0, head * width), row, width, buffers[0])
        write_row(buffers[0], width, part(cache, 0, width), target, 0)


@compiled
def _read_logits(job: _Job, row: int, buffers: _Buffers) -> tuple[Any, Any, Any]:
    """Fills the first buffer with the scaled logits less their maximum, and the second with their exponentials.

    Returns the unscaled maximum, the sum of the second buffer, and the mean of the first under the softmax.
    """
    scale = F32(job.number)
    read_row(job.matrices.first, row, job.columns, buffers[0])
    logits = floats(buffers[0])
    powers = floats(buffers[1])
    largest = maximum(buffers[0], job.columns)
    for i in range(job.columns):
        logits[i] = (logits[i] - largest) * scale
        powers[i] = exp(logits[i])
    normalizer = total(buffers[1], job.columns)
    return largest, normalizer, dot(buffers[0], buffers[1], job.columns) / normalizer


@compiled
def _logprobs(job: _Job, row: int, buffers: _Buffers) -> None:
    _, chosen, logprobs, entropy, _, _ = job.matrices
    largest, normalizer, mean = _read_logits(job, row, buffers)
    _float_row(logprobs, row)[0] = (_float_row(chosen, row)[0] - largest) * F32(job.number) - np.log(normalizer)
    _float_row(entropy, row)[0] = np.log(normalizer) - mean


@compiled
def _logprobs_backward(job: _Job, row: int, buffers: _Buffers) -> None:
    """Writes the gradient but for the label's own term."""
    _, grads, out, _, _, _ = job.matrices
    _, normalizer, mean = _read_logits(job, row, buffers)
    factor = -F32(job.number) / normalizer
    of_logprob = factor * _float_row(grads, row)[0]
    of_entropy = factor * _float_row(grads, row)[1]
    logits = floats(buffers[0])
    powers = floats(buffers[1])
    for i in range(job.columns):
        powers[i] *= of_logprob + of_entropy * (logits[i] - mean)
    write_row(buffers[1], job.columns, out, row, 0)


@compiled
def _draw(job: _Job, row: int, buffers: _Buffers) -> None:
    """Finds the run of tokens in which the cumulative sum passes the level, and then the token in it."""
    _, uniform, tokens, _, _, _ = job.matrices
    _read_logits(job, row, buffers)
    powers = floats(buffers[1])
    sums = floats(buffers[2])
    runs = -(-job.columns // _RUN)
    whole = 0.0
    for run in range(runs):
        sums[run] = total(buffers[1] + 4 * run * _RUN, min(_RUN, job.columns - run * _RUN))
        whole += sums[run]
    run, level = _first_past(sums, 0, runs, doubles(uniform.address)[row] * whole)
    longs(tokens.address)[row], _ = _first_past(powers, run * _RUN, min(job.columns, (run + 1) * _RUN), level)


@compiled
def _first_past(values: Any, start: int, end: int, level: float) -> tuple[int, float]:
    """Returns the index at which the sum of values passes the level, and what is left of the level before it.

    If rounding keeps the sum below the level, it is that of the last value above 0.
    """
    found = start
    left = level
    for i in range(start, end):
        if values[i] > 0 and level >= 0:
            found = i
            left = level
            level -= values[i]
    return found, left


@compiled
def _one_row(job: _Job, row: int, buffers: _Buffers) -> None:
    if job.operation == DECODE:
        read_row(job.matrices.first, row, job.columns, buffers[0])
        write_row(buffers[0], job.columns, job.matrices.second, row, 0)
    elif job.operation == RMS_NORM:
        _rms_norm(job, row, buffers)
    elif job.operation == RMS_NORM_BACKWARD:
        _rms_norm_backward(job, row, buffers)
    elif job.operation == SWIGLU:
        _swiglu(job, row, buffers)
    elif job.operation == SWIGLU_BACKWARD:
        _swiglu_backward(job, row, buffers)
    elif job.operation == SUM_ROWS:
        _sum_rows(job, row, buffers)
    elif job.operation == ROTATE:
        _rotate(job, row, buffers)
    elif job.operation == STORE:
        _store(job, row, buffers)
    elif job.operation == DRAW:
        _draw(job, row, buffers)
    elif job.operation == LOGPROBS:
        _logprobs(job, row, buffers)
    else:
        _logprobs_backward(job, row, buffers)


def _rowwise(block: int) -> None:
    scratch = take_scratch(block)
    job = _read_job(block, 0)
    buffers = scratch, scratch + job.buffer_bytes, scratch + 2 * job.buffer_bytes
    task_rows = max(1, min(_MOST_TASK_ROWS, job.rows // _FEWEST_TASKS))
    first = task_rows * next_task(block)
    while first < job.rows:
        for row in range(first, min(first + task_rows, job.rows)):
            _one_row(job, row, buffers)
        first = task_rows * next_task(block)


ROWWISE = Kernel(_rowwise, _Job)
