"""Measures how much of the gradient each term of the loss accounts for, which is logged as `grad_share/*`.

A term's gradient at the weights would take a backward pass of its own. At the logits it is known in closed form: the
term's derivative by a token's logprob or entropy, times the slope of that logprob or entropy.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from postrain.algo.loss import Tokens

TERMS = ("reward", "kl", "entropy")


def logit_slopes(logprobs: Tensor, sampled_from: Tensor, labels: Tensor) -> Tensor:
    """Returns the squared norms of the gradients, at the logits, of each label's logprob and of the entropy.

    Args:
        logprobs: `[tokens, vocabulary]`, over the whole vocabulary.
        sampled_from: `[tokens, vocabulary]`, the same after top-p.
        labels: `[tokens]`, the sampled ids.

    Returns:
        `[tokens, 2]`, with the logprob's in column 0 and the entropy's in column 1.
    """
    entropy_terms = logprobs.exp() * logprobs
    of_entropy = entropy_terms - logprobs.exp() * entropy_terms.sum(-1, keepdim=True)
    of_label = sampled_from.exp().scatter_add_(1, labels[:, None], -torch.ones_like(logprobs[:, :1]))
    return torch.stack([of_label.square().sum(-1), of_entropy.square().sum(-1)], 1)


def squared_norms(losses: Mapping[str, Tensor], tokens: Tokens, slopes: Tensor, kl_fraction: Tensor) -> Tensor:
    """Returns `[3]`: the squared norm of the gradient at the logits for each of `TERMS`.

    Args:
        losses: A scalar for each term that is on, computed from `tokens`.
        slopes: `[tokens, 2]`, from `logit_slopes`.
        kl_fraction: `[tokens]`, the share of each advantage that comes from a KL penalty in the reward.
    """

    def gradient(term: str, of: Tensor) -> Tensor:
        if term not in losses or not losses[term].requires_grad:
            return torch.zeros_like(of)
        return torch.autograd.grad(losses[term], of, retain_graph=True, materialize_grads=True)[0]

    policy = gradient("reward", tokens.logprobs)
    kl = gradient("kl", tokens.logprobs) + kl_fraction * policy
    sizes = torch.stack([(1 - kl_fraction) * policy, kl, gradient("entropy", tokens.entropy)], 1)
    squares = (sizes.double().square() * slopes[:, [0, 0, 1]]).sum(0)
    squares[0] += (gradient("reward", tokens.entropy).double().square() * slopes[:, 1]).sum()  # of a user's loss
    return squares


def shares(squares: Mapping[str, float]) -> dict[str, float]:
    """Returns each term's share of the sum of the norms, as metrics. All are 0 where there is no gradient."""
    total = sum(math.sqrt(squares[term]) for term in TERMS)
    return {f"grad_share/{term}": math.sqrt(squares[term]) / total if total else 0.0 for term in TERMS}
