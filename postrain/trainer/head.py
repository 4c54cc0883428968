"""From hidden states to the logprobs of the distribution that was sampled from, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from postrain.algo.attribution import logit_slopes
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.ops import head_logits
from postrain.trainer import cpu_ops


class _ScoredOnce(torch.autograd.Function):
    """Takes the logprobs' gradient in the forward pass, while their logits exist. Each depends on its own row alone.

    The backward pass computes the logits again only if the entropies get a gradient too.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, score: Callable[[Tensor], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            rows = hidden.detach().requires_grad_()
            logprobs, entropy, sizes = score(rows)
            (directions,) = torch.autograd.grad(logprobs.sum(), rows)
        ctx.score = score
        ctx.save_for_backward(hidden, directions)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(sizes)
        return logprobs.detach(), entropy.detach(), sizes

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        of_logprobs, of_entropy, _ = grads
        hidden, directions = ctx.saved_tensors
        total = torch.zeros_like(hidden) if of_logprobs is None else of_logprobs[:, None] * directions
        if of_entropy is not None:
            with torch.enable_grad():
                rows = hidden.detach().requires_grad_()
                total += torch.autograd.grad(ctx.score(rows)[1], rows, of_entropy)[0]
        return total.to(hidden.dtype), None


@dataclass(frozen=True)
class Head:
    """The language-model head, with the sampler's temperature and top-p. It never holds all tokens' logits at once."""

    weight: Weight  # this rank's rows of the vocabulary
    vocab: int
    logit_scale: float
    temperature: float
    top_p: float
    chunk_tokens: int

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns `[tokens, vocab]` logits for `[tokens, hidden]` states.

        They are float32, as in the sampler: rounding them to bfloat16 would be the largest part of the mismatch.
        """
        return self._products(hidden) * self.logit_scale

    def _products(self, hidden: Tensor) -> Tensor:
        local = head_logits(hidden, self.weight)
        if missing := -(-self.vocab // parallel_state.get_tensor_model_parallel_world_size()) - local.shape[1]:
            local = F.pad(local, (0, missing))  # the last rank's rows of a quantized head are not padded
        return tensor_parallel.gather_from_tensor_model_parallel_region(local)[:, : self.vocab]

    def score(
        self, hidden: Tensor, labels: Tensor, slopes: bool = False, trains_entropy: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the labels' logprobs `[tokens]`, the entropies `[tokens]`, and `logit_slopes` `[tokens, 2]`.

        Without `slopes` the last are ones. `trains_entropy` only chooses the faster way: with it, the backward pass
        recomputes each chunk's logits, and takes both gradients at once.
        """
        if len(labels) == 0:  # an empty pack must still take part in the backward pass
            return hidden.float().sum(1), hidden.float().sum(1), hidden.new_ones(0, 2)
        score: Any = partial(checkpoint, self._score_chunk, use_reentrant=False, preserve_rng_state=False)
        if hidden.requires_grad and not trains_entropy:
            score = self._score_once
        chunks = [
            score(rows, ids, slopes)
            for rows, ids in zip(hidden.split(self.chunk_tokens), labels.split(self.chunk_tokens), strict=True)
        ]
        logprobs, entropy, sizes = map(torch.cat, zip(*chunks, strict=True))
        return logprobs, entropy, sizes

    def _score_once(self, hidden: Tensor, labels: Tensor, slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        return _ScoredOnce.apply(hidden, partial(self._score_chunk, labels=labels, slopes=slopes))

    def _score_chunk(self, hidden: Tensor, labels: Tensor, slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        score = self._score_in_one_pass if hidden.is_cpu and self.top_p == 1 else self._score_with_pytorch
        return score(hidden, labels, slopes)

    def _score_with_pytorch(self, hidden: Tensor, labels: Tensor, slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits(hidden) / self.temperature
        whole = nucleus = logits.log_softmax(-1)
        entropy = -(whole.exp() * whole).sum(-1)
        if self.top_p < 1:
            nucleus = logits.masked_fill(_outside_nucleus(logits, labels, self.top_p), -torch.inf).log_softmax(-1)
        logprobs = nucleus.gather(1, labels[:, None])[:, 0]
        sizes = logit_slopes(whole.detach(), nucleus.detach(), labels) if slopes else logits.new_ones(len(labels), 2)
        return logprobs, entropy, sizes

    def _score_in_one_pass(self, hidden: Tensor, labels: Tensor, slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        products = self._products(hidden)
        scale = self.logit_scale / self.temperature
        logprobs, entropy = cpu_ops.logprobs_and_entropy(products, labels, scale)
        if not slopes:
            return logprobs, entropy, products.new_ones(len(labels), 2)
        whole = (products.detach() * scale).log_softmax(-1)
        return logprobs, entropy, logit_slopes(whole, whole, labels)


@torch.no_grad()
def _outside_nucleus(logits: Tensor, labels: Tensor, top_p: float) -> Tensor:
    """Marks the tokens that top-p sampling drops. The sampled one was in the sampler's nucleus, so it stays."""
    ascending, order = logits.sort(-1)
    dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
    return torch.zeros_like(dropped).scatter_(1, order, dropped).scatter_(1, labels[:, None], False)
