"""The policy loss and its regularizers, per completion token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from postrain.algo.recipe import Objective, Recipe
from postrain.config import ImportanceConfig

_MAX_LOG_RATIO = 20.0  # keeps exp() finite


@dataclass(frozen=True)
class Tokens:
    """Flat `[tokens]` tensors, one completion after another. `logprobs` and `entropy` carry the gradient."""

    lengths: list[int]
    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor  # the trainer's, before this step's first update
    rollout_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None = None

    def per_sequence(self, values: Tensor, mean: bool) -> Tensor:
        """Gives each token the sum or the mean over its completion."""
        parts = [(part.mean() if mean else part.sum()).expand(len(part)) for part in values.split(self.lengths)]
        return torch.cat(parts) if parts else values


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def estimate_kl(logprobs: Tensor, other: Tensor, estimator: str) -> Tensor:
    """Estimates KL(p, q) from log p and log q at samples of p. k1 and k3 are unbiased; k2 and k3 are never negative."""
    gap = logprobs - other
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    gap = gap.clamp(min=-_MAX_LOG_RATIO)  # an upper bound would free the tokens that have strayed furthest
    return torch.expm1(-gap) + gap


def sequence_weights(lengths: Sequence[int], normalize: str, max_tokens: int) -> list[float]:
    """For each completion of one update, the weight of each of its tokens in the loss."""
    if normalize == "sequences":
        return [1 / (len(lengths) * length) for length in lengths]
    return [1 / (sum(lengths) if normalize == "tokens" else len(lengths) * max_tokens)] * len(lengths)


def _surrogate(tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor]:
    """What is maximized, and where the clip acts."""
    log_ratio = tokens.logprobs - tokens.old_logprobs
    ratio = _exp(tokens.per_sequence(log_ratio, mean=True) if objective.ratio == "sequence" else log_ratio)
    bounded = ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    if objective.surrogate == "cap":  # only the weight is bounded, so every token keeps a gradient
        return bounded.detach() * tokens.advantages * tokens.logprobs, bounded != ratio
    plain = ratio * tokens.advantages
    clipped = bounded * tokens.advantages
    return torch.minimum(plain, clipped), clipped < plain


def _importance(tokens: Tokens, config: ImportanceConfig) -> tuple[Tensor, Tensor]:
    """The weights that correct for the sampler's rounding and its older adapter, and where they are out of bounds."""
    log_ratio = tokens.old_logprobs - tokens.rollout_logprobs
    weights = _exp(tokens.per_sequence(log_ratio, mean=False) if config.level == "sequence" else log_ratio)
    bounded = weights.clamp(config.low, config.high)
    outside = bounded != weights
    return bounded if config.mode == "truncate" else weights * ~outside, outside


def token_losses(tokens: Tokens, recipe: Recipe) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each token's loss from `reward`, and from `kl` and `entropy` if they are on. Also values to average and log."""
    gain, clipped = _surrogate(tokens, recipe.objective)
    gap = tokens.old_logprobs - tokens.rollout_logprobs
    metrics = {
        "clip_share": clipped,
        "mismatch/abs": gap.abs(),
        "mismatch/kl": estimate_kl(tokens.rollout_logprobs, tokens.old_logprobs, "k3"),
    }
    if recipe.importance.mode != "none":
        weights, metrics["mismatch/bounded_share"] = _importance(tokens, recipe.importance)
        gain = gain * weights
    terms = {"reward": -gain}
    if recipe.kl_in_loss:
        assert tokens.reference_logprobs is not None
        kl = metrics["kl"] = estimate_kl(tokens.logprobs, tokens.reference_logprobs, recipe.kl_estimator)
        if recipe.kl_estimator == "k1":  # its own gradient averages to zero, and would regularize nothing
            kl = kl.detach() * _exp(tokens.logprobs - tokens.old_logprobs)
        terms["kl"] = recipe.kl_in_loss * kl
    if recipe.entropy:
        terms["entropy"] = -recipe.entropy * tokens.entropy
    return terms, {name: value.detach().float() for name, value in metrics.items()}
