"""Gated DeltaNet's two recurrences in PyTorch, for both engines on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_TOKENS = 64


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Returns the SiLU of a causal convolution of each channel, in float32.

    `weight` is `[channels, width]`. `x` is `[..., width - 1 + tokens, channels]`, and begins with the inputs that came
    before the first token.
    """
    tokens = x.shape[-2] - weight.shape[1] + 1
    terms = (x[..., shift : shift + tokens, :].float() * column.float() for shift, column in enumerate(weight.T))
    return F.silu(sum(terms, torch.zeros(())))


def l2norm(x: Tensor) -> Tensor:
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule, and returns the outputs and the last state in float32.

    For each token, `S *= exp(decay)`, then `S += outer(key, beta * (value - key @ S))`, and the output is `query @ S`.
    Queries, keys and values are `[batch, tokens, heads, width]`, `decay` and `beta` are `[batch, tokens, heads]`, and
    `state` is `[batch, heads, key width, value width]`. Within a chunk, the corrections solve one triangular system.
    """
    inputs = (query.float() * query.shape[-1] ** -0.5, key, value, decay[..., None], beta[..., None])
    outputs = []
    for q, k, v, g, b in zip(*(x.float().transpose(1, 2).split(_CHUNK_TOKENS, 2) for x in inputs), strict=True):
        total = g.cumsum(2)  # the logarithm of the decay since the chunk began
        between = (total - total.mT).tril().exp().tril()  # the decay from the column's token to the row's
        errors = b * (v - total.exp() * (k @ state))
        writes = torch.linalg.solve_triangular(b * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
        outputs.append(total.exp() * (q @ state) + (q @ k.mT * between) @ writes)
        state = total[:, :, -1:].exp() * state + (k * between[:, :, -1:].mT).mT @ writes
    return torch.cat(outputs, 2).transpose(1, 2), state
