"""Grouped matrix products that decode their weights on the way, and add an adapter's product to the same sums.

A task is some rows of one group and some columns of the result. Its sums stay in the second-level cache until they are
complete, and are rounded once.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from postrain.cpu_kernels import dot_product as dots
from postrain.cpu_kernels import panel_product as panels
from postrain.cpu_kernels.dot_product import MAX_ROWS, dot_product
from postrain.cpu_kernels.floats import F32, floats, longs, scale_row
from postrain.cpu_kernels.launch import Kernel, compiled, next_task, reader, take_scratch, whole_lines
from postrain.cpu_kernels.matrices import BITS, FLOAT32, NVFP4, Matrix, fields, moved, part, read_row, write_row
from postrain.cpu_kernels.panel_product import panel_product
from postrain.cpu_kernels.vectors import CACHE_LINE

_MAX_COLUMNS = 512
_MIN_COLUMNS = 64
_TASKS_PER_THREAD = 2  # at least, if narrower tasks allow it
_SHORTEST_DOT = 128  # a shorter dot product would spend its time adding up its lanes
_PRODUCT_BYTES = max(dots.SCRATCH_BYTES, panels.SCRATCH_BYTES)
_SUMS_STRIDE = 4 * _MAX_COLUMNS + CACHE_LINE  # so that a column does not fall into one set of the cache
_INNER = _PRODUCT_BYTES + MAX_ROWS * _SUMS_STRIDE
_NO_MATRIX = (0, 0, 0, 0)

StackFields = tuple[int, int, int, int, int, int]
NO_STACK: StackFields = (*_NO_MATRIX, 0, 0)


class Stack(NamedTuple):
    """A matrix for each group."""

    matrix: Matrix
    step: int  # bytes from one to the next, or 0 if all groups share one
    factors: int  # the address of NVFP4's global scales


def plain_stack(weight: Tensor) -> StackFields:
    """Describes `[groups or 1, height, width]` values."""
    step, stride, inner = weight.stride()
    count, _, width = weight.shape
    if inner != 1 and width > 1:
        raise ValueError("The rows of a weight must be contiguous.")
    bits = BITS[weight.dtype]
    return weight.data_ptr(), bits, stride * bits >> 3, 0, step * bits >> 3 if count > 1 else 0, 0


def packed_stack(codes: Tensor, block_scales: Tensor, global_scales: Tensor) -> StackFields:
    """Describes `[groups or 1, height, width]` NVFP4 values. The tensors are contiguous, and the last is float32."""
    count, height, stride = codes.shape
    step = height * stride if count > 1 else 0
    return codes.data_ptr(), NVFP4, stride, block_scales.data_ptr(), step, global_scales.data_ptr()


def from_row(stack: StackFields, row: int) -> StackFields:
    """Describes the rows of a stack's matrices from this one on."""
    address, bits, stride, scales, step, factors = stack
    return address + row * stride, bits, stride, scales + row * stride // 8, step, factors


class Term(NamedTuple):
    """`x @ weight + (scale * x @ first) @ second` for each group, with the three on the right maybe transposed.

    The product in brackets has `x`'s type, and is also written to `inner` if that is given. The weight or the factors
    may be `NO_STACK`. The last dimension of every tensor is contiguous.
    """

    x: Tensor
    out: Tensor
    weight: StackFields
    first: StackFields = NO_STACK
    second: StackFields = NO_STACK
    rank: int = 0
    inner: Tensor | None = None


class _Term(NamedTuple):
    """A `Term` as the kernel reads it. The fields from `bounds` on are the same in all terms of a launch."""

    x: Matrix
    out: Matrix
    inner: Matrix
    weight: Stack
    first: Stack
    second: Stack
    rank: int
    columns: int
    depth: int
    bounds: int
    groups: int
    terms: int
    task_columns: int
    transposed: int
    scale: float


_read_term = reader(_Term)


@compiled
def _of_group(stack: Stack, group: int) -> Matrix:
    return moved(stack.matrix, group * stack.step)


@compiled
def _product(
    x: Matrix, weight: Matrix, sums: Matrix, size: tuple[int, int, int], transposed: bool, adding: bool, scratch: int
) -> None:
    rows, columns, depth = size
    if transposed and not adding and depth >= _SHORTEST_DOT:
        dot_product(x, weight, sums, rows, columns, depth, scratch)
    else:
        panel_product(x, weight, sums, size, transposed, adding, scratch)


@compiled
def _from_column(weight: Matrix, column: int, transposed: bool) -> Matrix:
    return part(weight, column, 0) if transposed else part(weight, 0, column)


@compiled
def _add_adapter(term: _Term, group: int, place: tuple[int, int, int, int], sums: Matrix, scratch: int) -> None:
    row, rows, column, columns = place
    transposed = term.transposed != 0
    stride = -(-4 * term.rank // CACHE_LINE) * CACHE_LINE
    exact = Matrix(scratch + _INNER, FLOAT32, stride, 0)
    rounded = Matrix(exact.address + MAX_ROWS * stride, term.x.bits, stride, 0)
    first = _of_group(term.first, group)
    _product(part(term.x, row, 0), first, exact, (rows, term.rank, term.depth), transposed, False, scratch)
    for i in range(rows):
        source = part(exact, i, 0).address
        scale_row(source, stride // 4, F32(term.scale))
        write_row(source, term.rank, rounded, i, 0)
        if term.inner.address and column == 0:
            write_row(source, term.rank, term.inner, row + i, 0)
    second = _from_column(_of_group(term.second, group), column, transposed)
    _product(rounded, second, sums, (rows, columns, term.rank), transposed, True, scratch)


@compiled
def _task(block: int, start: int, end: int, group: int, place: tuple[int, int, int, int], scratch: int) -> None:
    """Sums the terms from `start` to `end`, which have one `out` and one global scale."""
    row, rows, column, columns = place
    sums = Matrix(scratch + _PRODUCT_BYTES, FLOAT32, _SUMS_STRIDE, 0)
    leading = _read_term(block, start)
    transposed = leading.transposed != 0
    stack = leading.weight
    for number in range(start, end if stack.matrix.address else start):
        term = _read_term(block, number)
        weight = _from_column(_of_group(term.weight, group), column, transposed)
        _product(part(term.x, row, 0), weight, sums, (rows, columns, term.depth), transposed, number > start, scratch)
    for i in range(rows):
        if not stack.matrix.address:
            read_row(part(leading.out, row, column), i, columns, part(sums, i, 0).address)
        elif stack.factors:
            scale_row(part(sums, i, 0).address, columns, floats(stack.factors)[group if stack.step else 0])
    for number in range(start, end):
        if _read_term(block, number).rank:
            _add_adapter(_read_term(block, number), group, place, sums, scratch)
    for i in range(rows):
        write_row(part(sums, i, 0).address, columns, part(leading.out, row, column), i, 0)


def _multiply(block: int) -> None:
    scratch = take_scratch(block)
    shared = _read_term(block, 0)
    bounds = longs(shared.bounds)
    summed = 1 if shared.transposed else shared.terms
    mine = next_task(block)
    task = 0
    for group in range(shared.groups):
        end = bounds[group + 1]
        rows = end - bounds[group]
        step = -(-rows // -(-rows // MAX_ROWS)) if rows else 1
        for row in range(bounds[group], end, step):
            for number in range(0, shared.terms, summed):
                columns = _read_term(block, number).columns
                for column in range(0, columns, shared.task_columns):
                    if task == mine:
                        place = row, min(step, end - row), column, min(shared.task_columns, columns - column)
                        _task(block, number, number + summed, group, place, scratch)
                        mine = next_task(block)
                    task += 1


MULTIPLY = Kernel(_multiply, _Term)


def _task_columns(columns: int, row_tasks: int) -> int:
    """Returns how wide a task is. Wide ones pack their inputs less often, but every thread needs some."""
    wanted = _TASKS_PER_THREAD * torch.get_num_threads()
    return min(_MAX_COLUMNS, max(_MIN_COLUMNS, columns * row_tasks // wanted // _MIN_COLUMNS * _MIN_COLUMNS))


def _launch(
    terms: Sequence[Sequence[int]], size: tuple[int, int, int, int], bounds: Tensor, transposed: bool, scale: float
) -> None:
    """`terms` have the fields of `_Term` before `bounds`. `size` is (rows, columns, depth, the highest rank)."""
    rows, columns, depth, rank = size
    groups = bounds.numel() - 1
    task_columns = _task_columns(columns, max(min(groups, rows), rows // MAX_ROWS))
    shared = bounds.data_ptr(), groups, len(terms), task_columns, transposed, scale
    arguments: list[float] = []
    for term in terms:
        arguments += *term, *shared
    MULTIPLY(arguments, _INNER + 2 * MAX_ROWS * whole_lines(4 * rank), (rows + columns) * depth)


def _fields_after_out(term: Term) -> tuple[int, ...]:
    inner = _NO_MATRIX if term.inner is None else fields(term.inner)
    return *inner, *term.weight, *term.first, *term.second, term.rank, term.out.shape[1], term.x.shape[1]


def multiply(terms: Sequence[Term], bounds: Tensor, transposed: bool, scale: float = 1.0) -> None:
    """Computes terms for each group. Group `g` has the rows from `bounds[g]` to `bounds[g + 1]`, which are int64.

    With `transposed`, as in a forward pass, each term goes to its own `out`. Without, as in a backward pass, all have
    the same one, and are summed. Terms without a weight are added to what `out` has.
    """
    rows, depth = terms[0].x.shape
    columns = sum(term.out.shape[1] for term in terms) if transposed else terms[0].out.shape[1]
    described = [(*fields(term.x), *fields(term.out), *_fields_after_out(term)) for term in terms]
    _launch(described, (rows, columns, depth, max(term.rank for term in terms)), bounds, transposed, scale)


class Repeated:
    """The terms of a forward pass, to be computed for many inputs. Their own `x` and `out` give only the widths."""

    def __init__(self, terms: Sequence[Term]) -> None:
        *starts, self.columns = accumulate((term.out.shape[1] for term in terms), initial=0)
        self.depth = terms[0].x.shape[1]
        self._terms = list(zip(starts, map(_fields_after_out, terms), strict=True))
        self._rank = max(term.rank for term in terms)

    def __call__(self, x: Tensor, out: Tensor, bounds: Tensor) -> None:
        """Computes them for `x`. Their results lie side by side in `out`."""
        of_x = fields(x)
        address, bits, stride, _ = fields(out)
        terms = [(*of_x, address + (start * bits >> 3), bits, stride, 0, *rest) for start, rest in self._terms]
        _launch(terms, (x.shape[0], self.columns, self.depth, self._rank), bounds, transposed=True, scale=1.0)


class _WeightGrad(NamedTuple):
    thin: Matrix  # transposed
    wide: Matrix
    out: Matrix
    height: int
    columns: int
    bounds: int
    groups: int
    task_columns: int


_read_weight_grad = reader(_WeightGrad)


def _weight_grad(block: int) -> None:
    scratch = take_scratch(block)
    job = _read_weight_grad(block, 0)
    sums = Matrix(scratch + _PRODUCT_BYTES, FLOAT32, _SUMS_STRIDE, 0)
    stretches = -(-job.columns // job.task_columns)
    task = next_task(block)
    while task < job.groups * stretches:
        group = task // stretches
        column = task % stretches * job.task_columns
        columns = min(job.task_columns, job.columns - column)
        start = longs(job.bounds)[group]
        depth = longs(job.bounds)[group + 1] - start
        for row in range(0, job.height, MAX_ROWS):
            rows = min(MAX_ROWS, job.height - row)
            wide = part(job.wide, start, column)
            panel_product(part(job.thin, row, start), wide, sums, (rows, columns, depth), False, False, scratch)
            for i in range(rows):
                write_row(part(sums, i, 0).address, columns, part(job.out, group * job.height + row, column), i, 0)
        task = next_task(block)


WEIGHT_GRAD = Kernel(_weight_grad, _WeightGrad)


def weight_grad(thin: Tensor, wide: Tensor, bounds: Tensor) -> Tensor:
    """Returns `thin.T @ wide` for each group of rows, as float32 `[groups, thin's columns, wide's columns]`."""
    groups = bounds.numel() - 1
    height = thin.shape[1]
    columns = wide.shape[1]
    transposed = thin.new_empty(height, len(thin)).copy_(thin.T)
    out = thin.new_empty(groups * height, columns, dtype=torch.float32)
    sizes = height, columns, bounds.data_ptr(), groups, _task_columns(columns, groups)
    WEIGHT_GRAD((*fields(transposed), *fields(wide), *fields(out), *sizes), _INNER, wide.numel())
    return out.view(groups, height, columns)
