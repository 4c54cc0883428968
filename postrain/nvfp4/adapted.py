"""A frozen weight and its LoRA factors as one differentiable operation.

The adapter's products are thin, so their cost is the passes over the wide activations. Siblings therefore share one
product with their stacked A, and the frozen weight's product is added onto the adapter's as it is computed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from postrain.nvfp4 import ops
from postrain.nvfp4.devices import backend
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import EngineWeight

Factors = tuple[Tensor, Tensor]  # A as [experts, rank, in] and B as [experts, out, rank]; either may have one expert


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), 1)


def _stacked(factors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return _joined([factor.to(dtype) for factor in factors])


class _AdaptedLinear(torch.autograd.Function):
    """Takes the A of each sibling that `adapted` numbers, and then their B."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: EngineWeight,
        heights: Sequence[int],
        adapted: Sequence[int],
        groups: Groups,
        scale: float,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        a = _stacked(factors[: len(adapted)], x.dtype)
        inner = ops.grouped_linear(x, a, groups).mul_(scale)
        terms = zip(adapted, inner.chunk(len(adapted), 1), factors[len(adapted) :], strict=True)
        changes = {number: ops.grouped_linear(part, b, groups) for number, part, b in terms}
        outs = [changes[n] if n in changes else x.new_zeros(len(x), height) for n, height in enumerate(heights)]
        ops.products(weight, x.device).add_matmul(outs, x, ops.as_used(weight, x.dtype), groups)
        ctx.constants = weight, adapted, groups, scale
        ctx.save_for_backward(x, inner, *factors)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, adapted, groups, scale = ctx.constants
        x, inner, *factors = ctx.saved_tensors
        count = len(adapted)
        kernels = backend(x.device)
        inner_grads = []
        b_grads = []
        for number, part, b in zip(adapted, inner.chunk(count, 1), factors[count:], strict=True):
            grad = grads[number].contiguous()
            inner_grads.append(kernels.input_grad(grad, b.to(x.dtype), groups.of(b), x.dtype))
            b_grads.append(kernels.weight_grad(grad, part, groups.of(b)))
        inner_grad = _joined(inner_grads).mul_(scale)
        a_groups = groups.of(factors[0])
        a_grads = kernels.weight_grad(inner_grad, x, a_groups).chunk(count, 1)
        x_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = kernels.input_grad(inner_grad, _stacked(factors[:count], x.dtype), a_groups, x.dtype)
            ops.products(weight, x.device).add_input_grad(x_grad, _joined(grads), ops.as_used(weight, x.dtype), groups)
        return x_grad, None, None, None, None, None, *a_grads, *b_grads


class _FusedAdaptedLinear(torch.autograd.Function):
    """Does the same with a kernel that computes the adapter's products and the weight's in one pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: EngineWeight,
        heights: Sequence[int],
        adapted: Sequence[int],
        groups: Groups,
        scale: float,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        outs = [x.new_empty(len(x), height) for height in heights]
        inner = x.new_empty(len(x), len(adapted) * factors[0].shape[1])
        adapters = _by_sibling(factors, adapted, len(heights), x.dtype)
        backend(x.device).adapted_matmul(outs, x, ops.as_used(weight, x.dtype), adapters, groups, scale, inner)
        ctx.constants = weight, adapted, groups, scale
        ctx.save_for_backward(x, inner, *factors)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, adapted, groups, scale = ctx.constants
        x, inner, *factors = ctx.saved_tensors
        count = len(adapted)
        kernels = backend(x.device)
        inner_grad = torch.empty_like(inner)
        adapters = _by_sibling(factors, adapted, len(grads), x.dtype)
        x_grad = kernels.adapted_input_grad(grads, ops.as_used(weight, x.dtype), adapters, groups, scale, inner_grad)
        a_grads = kernels.weight_grad(inner_grad, x, groups.of(factors[0])).chunk(count, 1)
        terms = zip(adapted, inner.chunk(count, 1), factors[count:], strict=True)
        b_grads = [kernels.weight_grad(grads[number], part, groups.of(b)) for number, part, b in terms]
        return x_grad, None, None, None, None, None, *a_grads, *b_grads


def _by_sibling(
    factors: Sequence[Tensor], adapted: Sequence[int], siblings: int, dtype: torch.dtype
) -> list[Factors | None]:
    rounded = [factor.to(dtype).contiguous() for factor in factors]
    pairs = dict(zip(adapted, zip(rounded[: len(adapted)], rounded[len(adapted) :], strict=True), strict=True))
    return [pairs.get(number) for number in range(siblings)]


def adapted_linear(
    x: Tensor,
    weight: EngineWeight,
    heights: Sequence[int],
    adapters: Sequence[Factors | None],
    groups: Groups,
    scale: float = 1.0,
) -> Sequence[Tensor]:
    """Returns `x @ (W[e] + scale * B[e] @ A[e]).T` for each sibling projection, as `[rows, height]`.

    `x`, `weight` and `groups` are as for `grouped_linear`. The siblings lie one above the other in `weight`, which gets
    no gradient. `adapters` has each one's factors, or None.

        gate, up = adapted_linear(x, gate_up, [2048, 2048], [(gate_a, gate_b), (up_a, up_b)], groups)
    """
    pairs = {number: ops.with_padded_rank(*pair) for number, pair in enumerate(adapters) if pair}
    if not pairs:
        return ops.grouped_linear(x, weight, groups).split(list(heights), dim=1)
    a, b = zip(*pairs.values(), strict=True)
    function = _FusedAdaptedLinear if backend(x.device).fuses_adapters(x, weight) else _AdaptedLinear
    return function.apply(x, weight, heights, list(pairs), ops.checked_groups(x, weight, groups), scale, *a, *b)
