"""From hidden states to the logprobs of the distribution that was sampled from, a chunk of tokens at a time."""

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


class _KnownGradients(torch.autograd.Function):
    """Makes `[tokens]` values depend on `[tokens, hidden]` states, given each value's gradient by its own state."""

    @staticmethod
    def forward(ctx: Any, _hidden: Tensor, values: Tensor, gradients: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return (grads[0][:, None] * gradients).to(gradients.dtype), None, None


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
        self, hidden: Tensor, labels: Tensor, slopes: bool = False, entropy_grad: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the labels' logprobs `[tokens]`, the entropies `[tokens]`, and `logit_slopes` `[tokens, 2]`.

        Without `slopes` the last are ones. With `entropy_grad`, the backward pass recomputes each chunk's logits.
        Without it, the entropies are constants, and the logits are computed only once.
        """
        if len(labels) == 0:  # an empty pack must still take part in the backward pass
            return hidden.float().sum(1), hidden.float().sum(1), hidden.new_ones(0, 2)
        score: Any = partial(checkpoint, self._score_chunk, use_reentrant=False, preserve_rng_state=False)
        if hidden.requires_grad and not entropy_grad:
            score = self._score_and_differentiate
        chunks = [
            score(rows, ids, slopes)
            for rows, ids in zip(hidden.split(self.chunk_tokens), labels.split(self.chunk_tokens), strict=True)
        ]
        logprobs, entropy, sizes = map(torch.cat, zip(*chunks, strict=True))
        return logprobs, entropy, sizes

    def _score_and_differentiate(self, hidden: Tensor, labels: Tensor, slopes: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the gradient while the logits exist. Each logprob depends on its own row of `hidden` alone."""
        rows = hidden.detach().requires_grad_()
        logprobs, entropy, sizes = self._score_chunk(rows, labels, slopes)
        (gradients,) = torch.autograd.grad(logprobs.sum(), rows)
        return _KnownGradients.apply(hidden, logprobs.detach(), gradients), entropy.detach(), sizes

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
