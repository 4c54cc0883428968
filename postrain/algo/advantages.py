"""Group-relative advantages, and what is taken off a reward before them."""

import math
import sys
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from postrain.algo.recipe import Objective

_EPSILON = 1e-4  # keeps nearly equal rewards from being blown up to unit size
_SHRINK = 2.0**-64  # a power of two changes no digit
_LARGEST = sys.float_info.max


def overlong_share(length: int, max_tokens: int, overlong_tokens: int) -> float:
    """Returns the share of DAPO's overlong penalty that a completion of `length` tokens gets.

    It rises from 0 to 1 over the last `overlong_tokens` of the `max_tokens` that a completion may have. An agent's
    episode can be longer, and then gets the whole penalty.
    """
    return max(0.0, 1 - max(0, max_tokens - length) / overlong_tokens) if overlong_tokens else 0.0


class Advantage(NamedTuple):
    value: float
    from_kl: float  # the part of `value` that is due to the KL penalty, for the `grad_share/` metrics


def group_advantages(rewards: Sequence[float], kl_penalties: Sequence[float], objective: Objective) -> list[Advantage]:
    """Returns the advantage of each sample of one group.

    An advantage is the distance of reward less KL penalty from the group's mean, in standard deviations if the
    objective scales advantages. It is exactly 0 where the whole group agrees. The KL penalties are 0 unless
    `algo.kl.place=reward`, and the overlong penalty has been taken off `rewards` already.

    >>> group_advantages([1.0, 0.0], kl_penalties=[0.0, 0.5], objective=Objective(scale_advantages=False))
    [Advantage(value=0.75, from_kl=0.25), Advantage(value=-0.75, from_kl=-0.25)]
    """
    totals = [reward - penalty for reward, penalty in zip(rewards, kl_penalties, strict=True)]
    if not all(map(math.isfinite, totals)):  # the trainer then leaves the update out, and the guard reports it
        return [Advantage(math.nan, 0.0)] * len(totals)
    # Near the largest float, sums and differences would overflow.
    shrink = _SHRINK if any(abs(total) > _LARGEST * _SHRINK for total in totals) else 1.0
    totals = [total * shrink for total in totals]
    penalties = [penalty * shrink for penalty in kl_penalties]
    if len(totals) < 2 or not (spread := stdev(totals)):
        return [Advantage(0.0, 0.0)] * len(totals)
    unit = spread + _EPSILON * shrink if objective.scale_advantages else shrink
    mean = fmean(totals)
    mean_penalty = fmean(penalties)
    advantages = [max(-_LARGEST, min((total - mean) / unit, _LARGEST)) for total in totals]
    return [Advantage(value, (mean_penalty - own) / unit) for value, own in zip(advantages, penalties, strict=True)]
