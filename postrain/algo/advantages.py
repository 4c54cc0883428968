"""Group-relative advantages, and what is taken off a reward before them."""

from collections.abc import Sequence
from statistics import fmean, stdev

_EPSILON = 1e-4  # keeps nearly equal rewards from being blown up to unit size


def overlong_share(length: int, max_tokens: int, overlong_tokens: int) -> float:
    """Rises from 0 to 1 over the last `overlong_tokens` that a completion may have."""
    return max(0.0, 1 - (max_tokens - length) / overlong_tokens) if overlong_tokens else 0.0


def group_advantages(rewards: Sequence[float], penalties: Sequence[float], scale: bool) -> list[tuple[float, float]]:
    """For one group: each sample's advantage, and the part of it that is due to its penalty.

    An advantage is the distance of reward less penalty from the group's mean; with `scale`, in standard deviations.
    It is exactly 0 where the whole group agrees.
    """
    totals = [reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
    if len(totals) < 2 or not (spread := stdev(totals)):
        return [(0.0, 0.0)] * len(totals)
    unit, mean, mean_penalty = spread + _EPSILON if scale else 1.0, fmean(totals), fmean(penalties)
    return [((total - mean) / unit, (mean_penalty - own) / unit) for total, own in zip(totals, penalties, strict=True)]
