"""The CPU's kernels for attention, norms, the experts' activation and logprobs, as differentiable operations.

The sampler runs the same kernels, so both engines round alike. They are imported on use, as a GPU needs no numba.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from postrain.trainer.packing import Segment

if TYPE_CHECKING:
    from postrain.cpu_kernels.attention import Sequences


@lru_cache(maxsize=1)  # every layer asks for the same
def _as_sequences(segments: tuple[Segment, ...]) -> "Sequences":
    from postrain.cpu_kernels.attention import Sequences

    starts = [0, *accumulate(segment.length for segment in segments)]
    tokens = [np.arange(*ends) for ends in pairwise(starts)]
    keys = [np.concatenate([tokens[i] for i in (*after, own)]) for own, (_, after) in enumerate(segments)]
    counts = list(map(len, keys))
    spans = zip(starts, map(len, tokens), [0, *accumulate(counts)], counts, strict=False)
    return Sequences(np.array(list(spans)), np.concatenate(keys))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sequences: "Sequences", scale: float) -> Tensor:
        from postrain.cpu_kernels.attention import attend

        out = query.new_empty(*query.shape[:2], value.shape[2])
        attend(query, key, value, sequences, scale, out)
        ctx.constants = sequences, scale
        ctx.save_for_backward(query, key, value)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from postrain.cpu_kernels.attention import attend_backward

        return *attend_backward(*ctx.saved_tensors, *ctx.constants, *grads), None, None


def attention(query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
    """Attends within a pack. Queries, keys, values and the result are `[tokens, heads, head_dim]`."""
    return _Attention.apply(query, key, value, _as_sequences(tuple(segments)), scale)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
        from postrain.cpu_kernels import rowwise

        ctx.constants = eps, zero_centered
        ctx.save_for_backward(x, weight)
        return rowwise.rms_norm(x, weight, eps, zero_centered)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from postrain.cpu_kernels import rowwise

        return rowwise.rms_norm_backward(*ctx.saved_tensors, *ctx.constants, *grads), None, None, None


def rms_norm(x: Tensor, norm: Any, zero_centered: bool) -> Tensor:
    """Applies an `nn.RMSNorm`, whose weight is frozen. The result has that weight's type."""
    return _RMSNorm.apply(x, norm.weight, norm.eps, zero_centered)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
        from postrain.cpu_kernels import rowwise

        ctx.save_for_backward(gate, up, weights)
        return rowwise.swiglu(gate, up, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        from postrain.cpu_kernels import rowwise

        return rowwise.swiglu_backward(*ctx.saved_tensors, *grads)


def swiglu(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    """Returns `silu(gate) * up * weights[:, None]`."""
    return _SwiGLU.apply(gate, up, weights)


class _LogprobsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        from postrain.cpu_kernels import rowwise

        ctx.scale = scale
        ctx.save_for_backward(logits, labels)
        return rowwise.logprobs_and_entropy(logits, labels, scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from postrain.cpu_kernels import rowwise

        logits, labels = ctx.saved_tensors
        return rowwise.logprobs_and_entropy_backward(logits, labels, ctx.scale, *grads), None, None


def logprobs_and_entropy(logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns each row's logprob of its label, and its entropy, under the softmax of `logits * scale`."""
    return _LogprobsAndEntropy.apply(logits, labels, scale)
