"""Causal attention over keys that lie anywhere: in the pages of a KV cache, or in the segments of a pack.

A task gathers one head's keys and values of one sequence, and computes the scores of a block of queries at a time. The
query heads that share a key-value head count as further queries of it. For a single token it gathers nothing, and may
take several heads: see `decoding.py`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from postrain.cpu_kernels import panel_product as panels
from postrain.cpu_kernels.decoding import add_scores, add_values
from postrain.cpu_kernels.floats import F32, dot, floats, longs, softmax, zero_row
from postrain.cpu_kernels.launch import Kernel, compiled, next_task, reader, take_scratch, whole_lines
from postrain.cpu_kernels.matrices import (
    FLOAT32,
    Matrix,
    fields,
    gather,
    moved,
    pack,
    part,
    with_contiguous_rows,
    write_row,
)
from postrain.cpu_kernels.panel_product import panel_product
from postrain.cpu_kernels.vectors import CACHE_LINE, LANES, PAIRS, VECTOR, transpose_square

_BLOCK_ROWS = 96  # queries at a time
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Sequences:
    """Which keys each query sees. The arrays are contiguous int64.

    A row of `spans` is one sequence: its first query, its number of queries, its start in `places`, and its number of
    keys. Its queries belong to its last keys. `places` has the row of each key, in the order of the text. With `room`,
    a launch is also fit for sequences of that many keys.
    """

    spans: np.ndarray
    places: np.ndarray
    room: int = 0

    @cached_property
    def longest(self) -> tuple[int, int]:
        """The most queries that a sequence has, and the most keys."""
        _, queries, _, keys = self.spans.max(0, initial=0).tolist()
        return queries, max(keys, self.room)

    @cached_property
    def fields(self) -> tuple[int, int, int]:
        return self.spans.ctypes.data, len(self.spans), self.places.ctypes.data


class _Heads(NamedTuple):
    """A tensor `[rows, heads, width]`."""

    matrix: Matrix
    step: int  # bytes from one head to the next
    width: int


class _Job(NamedTuple):
    """In the backward pass, `out` is the result's gradient."""

    query: _Heads
    key: _Heads
    value: _Heads
    out: _Heads
    query_grad: _Heads
    key_grad: _Heads
    value_grad: _Heads
    heads: int  # of the keys
    sharing: int
    scale: float
    spans: int
    sequences: int
    places: int
    block_tokens: int
    task_heads: int  # in the forward pass
    buffer_bytes: int


class _Sequence(NamedTuple):
    first: int
    queries: int
    places: int  # their address
    keys: int


# The buffers of a thread
_KEYS, _VALUES, _QUERIES, _WEIGHTS, _RESULTS, _GRADS, _SLOPES, _TRANSPOSED, _KEY_GRADS, _VALUE_GRADS, _BUFFERS = range(
    11
)
_read_job = reader(_Job)


@compiled
def _sequence(job: _Job, number: int) -> _Sequence:
    span = longs(job.spans + 32 * number)
    return _Sequence(span[0], span[1], job.places + 8 * span[2], span[3])


@compiled
def _buffer(job: _Job, scratch: int, number: int, bits: int, width: int) -> Matrix:
    """Returns a matrix in scratch memory. Its rows have an odd number of cache lines, which spreads them over sets."""
    lines = -(-width * bits // (8 * CACHE_LINE)) | 1
    return Matrix(scratch + panels.SCRATCH_BYTES + number * job.buffer_bytes, bits, lines * CACHE_LINE, 0)


@compiled
def _operands(job: _Job, scratch: int, number: int, heads: _Heads) -> Matrix:
    """Returns a buffer for rows of a tensor, in the format in which they are multiplied."""
    return _buffer(job, scratch, number, heads.matrix.bits if PAIRS else FLOAT32, heads.width)


@compiled
def _copy_row(source: Matrix, width: int, target: Matrix, row: int) -> None:
    pack(source, 1, width, 0 if target.bits == FLOAT32 else 1, part(target, row, 0).address, 0, VECTOR)


@compiled
def _head(heads: _Heads, row: int, head: int) -> Matrix:
    return moved(heads.matrix, row * heads.matrix.stride + head * heads.step)


@compiled
def _gather_keys(job: _Job, sequence: _Sequence, head: int, scratch: int) -> tuple[Matrix, Matrix]:
    keys = _operands(job, scratch, _KEYS, job.key)
    values = _operands(job, scratch, _VALUES, job.value)
    key = _head(job.key, 0, head)
    value = _head(job.value, 0, head)
    gather(key, sequence.places, sequence.keys, job.key.width, keys, value.address - key.address)
    gather(value, sequence.places, sequence.keys, job.value.width, values, 0)
    return keys, values


@compiled
def _query_row(job: _Job, heads: _Heads, first: int, head: int, row: int) -> Matrix:
    """Returns where a tensor has this row of the block that begins at token `first`."""
    return _head(heads, first + row // job.sharing, head * job.sharing + row % job.sharing)


@compiled
def _gather_queries(job: _Job, heads: _Heads, first: int, head: int, rows: int, target: Matrix) -> None:
    for row in range(rows):
        _copy_row(_query_row(job, heads, first, head, row), heads.width, target, row)


@compiled
def _scatter_queries(job: _Job, heads: _Heads, first: int, head: int, rows: int, source: Matrix) -> None:
    for row in range(rows):
        write_row(part(source, row, 0).address, heads.width, _query_row(job, heads, first, head, row), 0, 0)


@compiled
def _weights(job: _Job, queries: Matrix, keys: Matrix, tokens: int, visible: int, scratch: int) -> Matrix:
    """Returns the attention weights of a block, whose last token sees `visible` keys."""
    rows = tokens * job.sharing
    weights = _buffer(job, scratch, _WEIGHTS, FLOAT32, visible)
    panel_product(queries, keys, weights, (rows, visible, job.key.width), True, False, scratch)
    for row in range(rows):
        address = part(weights, row, 0).address
        seen = visible - tokens + 1 + row // job.sharing
        softmax(address, seen, F32(job.scale))
        zero_row(address + 4 * seen, visible - seen)
    return weights


@compiled
def _forward_of_sequence(job: _Job, sequence: _Sequence, head: int, scratch: int) -> None:
    queries = _operands(job, scratch, _QUERIES, job.query)
    results = _buffer(job, scratch, _RESULTS, FLOAT32, job.value.width)
    keys, values = _gather_keys(job, sequence, head, scratch)
    for done in range(0, sequence.queries, job.block_tokens):
        tokens = min(job.block_tokens, sequence.queries - done)
        rows = tokens * job.sharing
        visible = sequence.keys - sequence.queries + done + tokens
        _gather_queries(job, job.query, sequence.first + done, head, rows, queries)
        weights = _weights(job, queries, keys, tokens, visible, scratch)
        panel_product(weights, values, results, (rows, job.value.width, visible), False, False, scratch)
        _scatter_queries(job, job.out, sequence.first + done, head, rows, results)


@compiled
def _forward_of_token(job: _Job, sequence: _Sequence, head: int, scratch: int) -> None:
    """Does the same for a sequence with one query. Meanwhile it prefetches the next head's keys and values."""
    queries = _operands(job, scratch, _QUERIES, job.query)
    weights = _buffer(job, scratch, _WEIGHTS, FLOAT32, sequence.keys)
    results = _buffer(job, scratch, _RESULTS, FLOAT32, job.value.width)
    rows = job.sharing
    _gather_queries(job, job.query, sequence.first, head, rows, queries)
    zero_row(weights.address, rows * weights.stride // 4)
    zero_row(results.address, rows * results.stride // 4)
    keys = _head(job.key, 0, head)
    values = _head(job.value, 0, head)
    add_scores(queries, keys, weights, sequence.places, rows, sequence.keys, job.key.width, job.key.step)
    for row in range(rows):
        softmax(part(weights, row, 0).address, sequence.keys, F32(job.scale))
    add_values(weights, values, results, sequence.places, rows, sequence.keys, job.value.width, job.value.step)
    _scatter_queries(job, job.out, sequence.first, head, rows, results)


def _forward(block: int) -> None:
    scratch = take_scratch(block)
    job = _read_job(block, 0)
    parts = -(-job.heads // job.task_heads)
    task = next_task(block)
    while task < parts * job.sequences:
        first = task // job.sequences * job.task_heads  # so that a prefix which sequences share stays in the cache
        sequence = _sequence(job, task % job.sequences)
        for head in range(first, min(first + job.task_heads, job.heads)):
            if sequence.queries == 1:
                _forward_of_token(job, sequence, head, scratch)
            else:
                _forward_of_sequence(job, sequence, head, scratch)
        task = next_task(block)


@compiled
def _add_transposed_product(
    job: _Job, left: Matrix, right: Matrix, sums: Matrix, size: tuple[int, int, int], scratch: int
) -> None:
    """Adds `left.T @ right` to `sums`."""
    rows, _, depth = size
    transposed = _buffer(job, scratch, _TRANSPOSED, FLOAT32, depth)
    for row in range(0, rows, LANES):
        for column in range(0, depth, LANES):
            source = part(left, column, row).address
            transpose_square(source, left.stride, part(transposed, row, column).address, transposed.stride)
    panel_product(transposed, right, sums, size, False, True, scratch)


@compiled
def _through_softmax(weights: int, slopes: int, count: int, scale: Any) -> None:
    """Turns the gradient of a row's weights into that of its scores."""
    mean = dot(weights, slopes, count)
    weight = floats(weights)
    slope = floats(slopes)
    for i in range(count):
        slope[i] = weight[i] * (slope[i] - mean) * scale


@compiled
def _backward_of_sequence(job: _Job, sequence: _Sequence, head: int, scratch: int) -> None:
    keys, values = _gather_keys(job, sequence, head, scratch)
    queries = _operands(job, scratch, _QUERIES, job.query)
    grads = _operands(job, scratch, _GRADS, job.out)
    query_grads = _buffer(job, scratch, _RESULTS, FLOAT32, job.key.width)
    key_grads = _buffer(job, scratch, _KEY_GRADS, FLOAT32, job.key.width)
    value_grads = _buffer(job, scratch, _VALUE_GRADS, FLOAT32, job.value.width)
    zero_row(key_grads.address, sequence.keys * key_grads.stride // 4)
    zero_row(value_grads.address, sequence.keys * value_grads.stride // 4)
    for done in range(0, sequence.queries, job.block_tokens):
        tokens = min(job.block_tokens, sequence.queries - done)
        rows = tokens * job.sharing
        visible = sequence.keys - sequence.queries + done + tokens
        _gather_queries(job, job.query, sequence.first + done, head, rows, queries)
        _gather_queries(job, job.out, sequence.first + done, head, rows, grads)
        weights = _weights(job, queries, keys, tokens, visible, scratch)
        slopes = _buffer(job, scratch, _SLOPES, FLOAT32, visible)
        panel_product(grads, values, slopes, (rows, visible, job.value.width), True, False, scratch)
        for row in range(rows):
            _through_softmax(part(weights, row, 0).address, part(slopes, row, 0).address, visible, F32(job.scale))
        panel_product(slopes, keys, query_grads, (rows, job.key.width, visible), False, False, scratch)
        _scatter_queries(job, job.query_grad, sequence.first + done, head, rows, query_grads)
        _add_transposed_product(job, weights, grads, value_grads, (visible, job.value.width, rows), scratch)
        _add_transposed_product(job, slopes, queries, key_grads, (visible, job.key.width, rows), scratch)
    for i in range(sequence.keys):
        place = longs(sequence.places)[i]
        write_row(part(key_grads, i, 0).address, job.key.width, _head(job.key_grad, place, head), 0, 1)
        write_row(part(value_grads, i, 0).address, job.value.width, _head(job.value_grad, place, head), 0, 1)


def _backward(block: int) -> None:
    scratch = take_scratch(block)
    job = _read_job(block, 0)
    head = next_task(block)
    while head < job.heads:  # sequences share keys, so one thread adds up all of a head's
        for number in range(job.sequences):
            _backward_of_sequence(job, _sequence(job, number), head, scratch)
        head = next_task(block)


FORWARD = Kernel(_forward, _Job)
BACKWARD = Kernel(_backward, _Job)


def _run(kernel: Kernel, tensors: list[Tensor], sequences: Sequences, scale: float) -> None:
    query, key, value = tensors[:3]
    heads = key.shape[1]
    sharing = query.shape[1] // heads
    block_tokens = max(1, _BLOCK_ROWS // sharing)
    sides = block_tokens * sharing, key.shape[2], value.shape[2]
    most_queries, longest = sequences.longest
    # A cache has a token's heads close together, so in decoding a task takes as many as leave work for every thread.
    shares = -(-_TASKS_PER_THREAD * torch.get_num_threads() // max(1, len(sequences.spans)))
    task_heads = max(1, heads // shares) if most_queries == 1 else 1
    margin = 2 * CACHE_LINE // 4  # for whole vectors, and for the padding of a row
    buffer_bytes = whole_lines(4 * (max(sides) + margin) * (max(longest, *sides) + margin))
    arguments: list[float] = []
    for tensor in tensors:
        arguments += (*fields(tensor), tensor.stride(1) * tensor.element_size(), tensor.shape[2])
    arguments += [0] * (6 * (7 - len(tensors)))  # the gradients, in a forward pass
    arguments += heads, sharing, scale, *sequences.fields, block_tokens, task_heads, buffer_bytes
    kernel(arguments, panels.SCRATCH_BYTES + _BUFFERS * buffer_bytes, query.numel() * longest)


def attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, out: Tensor) -> None:
    """Writes the attention of the sequences' queries to their rows of `out`. All are `[rows, heads, width]`."""
    _run(FORWARD, [*map(with_contiguous_rows, (query, key, value)), out], sequences, scale)


def attend_backward(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `attend`'s first three arguments, given that of `out`. Every query is in a sequence."""
    of_query = query.new_empty(query.shape)
    of_key = key.new_zeros(key.shape, dtype=torch.float32)
    of_value = value.new_zeros(value.shape, dtype=torch.float32)
    inputs = map(with_contiguous_rows, (query, key, value, grad))
    _run(BACKWARD, [*inputs, of_query, of_key, of_value], sequences, scale)
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)
