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

    It rises from 0 to 1 over the last `overlong_tokens` of the `max_tokens` that a completion may have. An agent's
    episode can be longer, and then gets the whole penalty.
    """
    return max(0.0, 1 - max(0, max_tokens - length) / overlong_tokens) if overlong_tokens else 0.0


def _shrink_and_unit(rewards: Sequence[float], scale: bool) -> tuple[float, float]:
    """Returns a factor that keeps sums of the rewards from overflowing, and an advantage's unit after that factor.

    The unit is infinite where the whole group agrees.
    """
    shrink = _SHRINK if any(abs(reward) > _LARGEST * _SHRINK for reward in rewards) else 1.0
    if len(rewards) < 2 or not (spread := stdev(reward * shrink for reward in rewards)):
        return shrink, math.inf
    return shrink, spread + _EPSILON * shrink if scale else shrink


def _distances(values: Sequence[float], shrink: float, unit: float) -> list[float]:
    if unit == math.inf:
        return [0.0] * len(values)
    mean = fmean(value * shrink for value in values)
    return [max(-_LARGEST, min((value * shrink - mean) / unit, _LARGEST)) for value in values]


def group_relative(rewards: Sequence[float], scale: bool = True, **_: object) -> list[float]:
    """Returns each reward's distance from the group's mean, which is the built-in `algo.advantage`.

    With `scale` it is in units of the group's standard deviation plus 1e-4. It is exactly 0 where the group agrees.

    >>> group_relative(rewards=[1.0, 0.0], scale=False)
    [0.5, -0.5]
    """
    return _distances(rewards, *_shrink_and_unit(rewards, scale))


def kl_parts(rewards: Sequence[float], kl_penalties: Sequence[float], scale: bool) -> list[float]:
    """Returns the part of each of `group_relative`'s advantages that is due to a KL penalty, for `grad_share/*`.

    The penalties have been taken off `rewards` already.

    >>> kl_parts([1.0, -0.5], kl_penalties=[0.0, 0.5], scale=False)
    [0.25, -0.25]
    """
    return _distances([-penalty for penalty in kl_penalties], *_shrink_and_unit(rewards, scale))
