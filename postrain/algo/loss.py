"""The policy loss and its regularizers, per completion token."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from postrain.algo.recipe import Objective, Recipe
from postrain.config import ImportanceConfig

_MAX_LOG_RATIO = 20.0  # keeps exp() finite
OWN_METRICS = "objective/"  # begins the name of each metric that a user's loss returns

# Takes `Tokens.keywords`. Returns each token's loss, and metrics with a value for each token.
LossFunction = Callable[..., tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class Tokens:
    """What the loss needs to know about the sampled tokens of one micro-batch.

    Each tensor is flat, `[tokens]`, with one completion after another. Only `logprobs` and `entropy` carry a gradient.

    Attributes:
        lengths: The number of tokens of each completion. They add up to `tokens`.
        logprobs: The trainer's, under the current adapter.
        entropy: Of the trainer's distribution at each position, in nats.
        old_logprobs: The trainer's, before this step's first update.
        rollout_logprobs: The sampler's, from when it sampled the tokens.
        advantages: Each token's. Without a teacher or the user's own, that is its completion's advantage.
        reference_logprobs: The reference policy's, if the loss has a KL term.
    """

    lengths: list[int]
    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    rollout_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None = None

    def keywords(self) -> dict[str, Tensor | list[int]]:
        """Returns what a loss function is given."""
        return {name: value for name, value in vars(self).items() if name != "reference_logprobs"}


def _per_sequence(values: Tensor, lengths: list[int], mean: bool) -> Tensor:
    """Gives each token the sum or the mean of `values` over its completion: `[tokens]` to `[tokens]`."""
    parts = [(part.mean() if mean else part.sum()).expand(len(part)) for part in values.split(lengths)]
    return torch.cat(parts) if parts else values


def is_finite_update(metrics: Mapping[str, float]) -> bool:
    """Whether an update may be applied. A clipped ratio hides a NaN from the gradient, but not from all metrics."""
    return all(math.isfinite(value) for name, value in metrics.items() if not name.startswith(OWN_METRICS))


def _clamped_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def estimate_kl(logprobs: Tensor, other: Tensor, estimator: str) -> Tensor:
    """Estimates KL(p, q) for each token, from log p (`logprobs`) and log q (`other`) at samples of p.

    With r = q / p, `k1` is -log r, `k2` is (log r)^2 / 2, and `k3` is r - 1 - log r. `k1` and `k3` are unbiased, and
    `k2` and `k3` are never negative. The result has the shape of the inputs.
    """
    gap = logprobs - other
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    gap = gap.clamp(min=-_MAX_LOG_RATIO)  # an upper bound would free the tokens that have strayed furthest
    return torch.expm1(-gap) + gap


def sequence_weights(lengths: Sequence[int], normalize: str, max_tokens: int) -> list[float]:
    """Returns, for each completion of one update, the weight that each of its tokens has in the loss.

    The weights are for the whole update, so the weighted losses of micro-batches and ranks only have to be added up.

    >>> sequence_weights([1, 4], "tokens", max_tokens=8)
    [0.2, 0.2]
    >>> sequence_weights([1, 4], "sequences", max_tokens=8)
    [0.5, 0.125]
    """
    if normalize == "sequences":
        return [1 / (len(lengths) * length) for length in lengths]
    return [1 / (sum(lengths) if normalize == "tokens" else len(lengths) * max_tokens)] * len(lengths)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    lengths: list[int],
    ratio: str = Objective.ratio,
    surrogate: str = Objective.surrogate,
    clip_low: float = Objective.clip_low,
    clip_high: float = Objective.clip_high,
    **_: object,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's loss and the metric `clip_share`, all as `[tokens]`. It is the built-in `algo.loss`.

    The last four arguments are the settings of the same names under `algo`. Their defaults are GRPO's.
    """
    log_ratio = logprobs - old_logprobs
    ratios = _clamped_exp(_per_sequence(log_ratio, lengths, mean=True) if ratio == "sequence" else log_ratio)
    bounded = ratios.clamp(1 - clip_low, 1 + clip_high)
    if surrogate == "cap":  # only the weight is bounded, so every token keeps a gradient
        return -(bounded.detach() * advantages * logprobs), {"clip_share": bounded != ratios}
    plain = ratios * advantages
    clipped = bounded * advantages
    return -torch.minimum(plain, clipped), {"clip_share": clipped < plain}


def _built_in_loss(objective: Objective) -> LossFunction:
    parts = {name: getattr(objective, name) for name in ("ratio", "surrogate", "clip_low", "clip_high")}
    return partial(policy_loss, **parts)


def _importance_weights(tokens: Tokens, config: ImportanceConfig) -> tuple[Tensor, Tensor]:
    """Returns the importance weights, and whether each was out of bounds, both as `[tokens]`.

    They correct for the sampler's rounding, and for its older adapter in async mode.
    """
    log_ratio = tokens.old_logprobs - tokens.rollout_logprobs
    if config.level == "sequence":
        log_ratio = _per_sequence(log_ratio, tokens.lengths, mean=False)
    weights = _clamped_exp(log_ratio)
    bounded = weights.clamp(config.low, config.high)
    outside = bounded != weights
    return bounded if config.mode == "truncate" else weights * ~outside, outside


def token_losses(
    tokens: Tokens, recipe: Recipe, own_loss: LossFunction | None = None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns each token's loss by term, and metrics to average and log. All tensors are `[tokens]`.

    The term `reward` is the policy loss. `kl` and `entropy` are there if they are on, and include their coefficients.
    The caller weights the terms by `sequence_weights` and adds them up.
    """
    if recipe.is_sft:
        return {"reward": -tokens.logprobs}, {}
    loss, metrics = (own_loss or _built_in_loss(recipe.objective))(**tokens.keywords())
    gap = tokens.old_logprobs - tokens.rollout_logprobs
    metrics |= {
        "mismatch/abs": gap.abs(),
        "mismatch/kl": estimate_kl(tokens.rollout_logprobs, tokens.old_logprobs, "k3"),
    }
    if recipe.importance.mode != "none":
        weights, metrics["mismatch/bounded_share"] = _importance_weights(tokens, recipe.importance)
        loss = loss * weights
    terms = {"reward": loss}
    if recipe.kl_in_loss:
        assert tokens.reference_logprobs is not None
        kl = metrics["kl"] = estimate_kl(tokens.logprobs, tokens.reference_logprobs, recipe.kl_estimator)
        if recipe.kl_estimator == "k1":  # its own gradient averages to zero, and would regularize nothing
            kl = kl.detach() * _clamped_exp(tokens.logprobs - tokens.old_logprobs)
        terms["kl"] = recipe.kl_in_loss * kl
    if recipe.entropy:
        terms["entropy"] = -recipe.entropy * tokens.entropy
    return terms, {name: value.detach().float() for name, value in metrics.items()}
