"""Group-relative advantages, and what is taken off a reward before them."""

import math
import sys
from collections.abc import Sequence
from statistics import fmean, stdev

_EPSILON = 1e-4  # keeps nearly equal rewards from being blown up to unit size
_SHRINK = 2.0**-64  # a power of two changes no digit
_LARGEST = sys.float_info.max


def overlong_share(length: int, max_tokens: int, overlong_tokens: int) -> float:
    """Returns the share of DAPO's overlong penalty that a completion of `length` tokens gets.

    It rises from 0 to 1 over the last `overlong_tokens` of the `max_tokens` that a completion may have.
    """
    return max(0.0, 1 - (max_tokens - length) / overlong_tokens) if overlong_tokens else 0.0


def group_advantages(rewards: Sequence[float], penalties: Sequence[float], scale: bool) -> list[tuple[float, float]]:
    """Returns the advantage of each sample of one group, and the part of it that is due to its penalty.

    An advantage is the distance of reward less penalty from the group's mean; with `scale`, in standard deviations. It
    is exactly 0 where the whole group agrees.

    >>> group_advantages(rewards=[1.0, 0.0], penalties=[0.0, 0.5], scale=False)
    [(0.75, 0.25), (-0.75, -0.25)]
    """
    totals = [reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
    if not all(map(math.isfinite, totals)):  # the trainer then leaves the update out, and the guard reports it
        return [(math.nan, 0.0)] * len(totals)
    # Near the largest float, sums and differences would overflow.
    shrink = _SHRINK if any(abs(total) > _LARGEST * _SHRINK for total in totals) else 1.0
    totals = [total * shrink for total in totals]
    penalties = [penalty * shrink for penalty in penalties]
    if len(totals) < 2 or not (spread := stdev(totals)):
        return [(0.0, 0.0)] * len(totals)
    unit = spread + _EPSILON * shrink if scale else shrink
    mean = fmean(totals)
    mean_penalty = fmean(penalties)
    advantages = [max(-_LARGEST, min((total - mean) / unit, _LARGEST)) for total in totals]
    return list(zip(advantages, [(mean_penalty - own) / unit for own in penalties], strict=True))
