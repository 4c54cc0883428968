"""Sorts the routes of a batch by expert. A route is one token's way to one of its experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from postrain.cpu_kernels.floats import floats, longs
from postrain.cpu_kernels.launch import Kernel, reader, take_scratch


class SortedRoutes(NamedTuple):
    """The rows of the experts' inputs. Only the first `bounds[-1]` of `tokens` and `weights` are written."""

    bounds: Tensor  # [experts + 1]: where each expert's rows begin
    tokens: Tensor  # [routes]: the token of each row
    weights: Tensor  # [routes]: its weight
    places: Tensor  # [tokens, top_k]: the row of each route, or -1


class _Job(NamedTuple):
    """All but the first three are addresses."""

    routes: int
    top_k: int
    experts: int
    wanted_tokens: int
    chosen: int
    chosen_weights: int
    bounds: int
    tokens: int
    weights: int
    places: int


_read_job = reader(_Job)


def _sort(block: int) -> None:
    job = _read_job(block, 0)
    chosen = longs(job.chosen)
    bounds = longs(job.bounds)
    next_rows = longs(take_scratch(block))
    wanted = min(job.routes, longs(job.wanted_tokens)[0] * job.top_k) if job.wanted_tokens else job.routes
    for expert in range(job.experts + 1):
        bounds[expert] = 0
    for route in range(wanted):
        if 0 <= chosen[route] < job.experts:
            bounds[chosen[route] + 1] += 1
    for expert in range(job.experts):
        next_rows[expert] = bounds[expert]
        bounds[expert + 1] += bounds[expert]
    for route in range(job.routes):
        row = -1
        if route < wanted and 0 <= chosen[route] < job.experts:
            row = next_rows[chosen[route]]
            next_rows[chosen[route]] += 1
            longs(job.tokens)[row] = route // job.top_k
            floats(job.weights)[row] = floats(job.chosen_weights)[route]
        longs(job.places)[route] = row


SORT = Kernel(_sort, _Job)


def sort_routes(chosen: Tensor, weights: Tensor, experts: int, wanted_tokens: Tensor | None = None) -> SortedRoutes:
    """Sorts `[tokens, top_k]` experts and their weights, and keeps the tokens' order.

    An expert of -1 gets no row. Nor does a token after the first `wanted_tokens`, which is one int64 value.
    """
    if chosen.shape != weights.shape:
        raise ValueError(f"Experts of {tuple(chosen.shape)} do not fit weights of {tuple(weights.shape)}.")
    chosen = chosen.long().contiguous()
    weights = weights.float().contiguous()
    routes = chosen.numel()
    out = SortedRoutes(
        chosen.new_empty(experts + 1), chosen.new_empty(routes), weights.new_empty(routes), torch.empty_like(chosen)
    )
    addresses = [0 if each is None else each.data_ptr() for each in (wanted_tokens, chosen, weights, *out)]
    SORT((routes, chosen.shape[1], experts, *addresses), 8 * experts, work=0)
    return out
