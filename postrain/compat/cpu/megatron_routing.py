"""Megatron's router, and its ways to the experts and back, on the kernels that the sampler uses on a CPU."""

from typing import Any

import torch
from megatron.core.transformer.moe import router, token_dispatcher
from torch import Tensor

from postrain.cpu_kernels.matrices import with_contiguous_rows
from postrain.cpu_kernels.routing import SortedRoutes, sort_routes
from postrain.cpu_kernels.rowwise import sum_rows
from postrain.nvfp4.ops import linear


def _router_logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies with float32 sums. As in every other layer, the result's gradient is rounded to the operands' type.

    Megatron would copy `x` to float32, and compute the frozen weight's gradient too.
    """
    logits = linear(x.to(torch.promote_types(x.dtype, weight.dtype)), weight, dtype)
    return logits if bias is None else logits + bias


def _sorted(routing_map: Tensor, count: int) -> SortedRoutes:
    """Sorts the `count` routes that a boolean `[tokens, experts]` marks."""
    experts = routing_map.shape[1]
    routes = sort_routes(torch.arange(experts).where(routing_map, -1), routing_map, experts)
    if routes.bounds[-1] != count:
        raise ValueError(f"The router has chosen {routes.bounds[-1]} routes, but the dispatcher has {count} rows.")
    return routes._replace(tokens=routes.tokens[:count])


class _Spread(torch.autograd.Function):
    """Copies each token to the rows of its experts. `_Sum` is its transpose, so each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: SortedRoutes) -> Tensor:
        ctx.routes = routes
        return x.index_select(0, routes.tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(*grads, ctx.routes), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: SortedRoutes) -> Tensor:
        ctx.routes = routes
        out = rows.new_empty(len(routes.places), rows.shape[1])
        sum_rows(with_contiguous_rows(rows), routes.places, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(*grads, ctx.routes), None


def _permute(x: Tensor, routing_map: Tensor, *, probs: Tensor, num_out_tokens: int, **_: Any) -> tuple[Any, ...]:
    routes = _sorted(routing_map, num_out_tokens)
    experts = torch.repeat_interleave(routes.bounds.diff())
    return _Spread.apply(x, routes), probs[routes.tokens, experts], routes.tokens, None, None


def _unpermute(rows: Tensor, _tokens: Tensor, *, routing_map: Tensor, **_: Any) -> Tensor:
    return _Sum.apply(rows, _sorted(routing_map, len(rows)))


def install() -> None:
    """Replaces them for the all-to-all dispatcher without a capacity, which is the only one that postrain builds."""
    router.router_gating_linear = _router_logits
    token_dispatcher.permute = _permute
    token_dispatcher.unpermute = _unpermute
