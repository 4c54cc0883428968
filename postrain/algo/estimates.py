"""Mean reward and pass@k, with 95% intervals that treat the prompts as the independent draws."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

_Z, _RESAMPLES = NormalDist().inv_cdf(0.975), 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def _share(values: Sequence[float]) -> Estimate:
    """Wilson's interval, which is cautious for values between 0 and 1, and not empty where all are equal."""
    share, pull = fmean(values), _Z**2 / len(values)
    middle, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return Estimate(share, max(0, (middle - half) / (1 + pull)), min(1, (middle + half) / (1 + pull)))


def mean_reward(groups: Sequence[Sequence[float]]) -> Estimate:
    """A bootstrap over the prompts, unless all rewards are 0 or 1."""
    means = np.array(list(map(fmean, groups)))
    if all(reward in (0, 1) for group in groups for reward in group):
        return _share(means.tolist())
    generator = np.random.default_rng(0)
    resampled = [generator.choice(means, len(means)).mean() for _ in range(_RESAMPLES)]
    return Estimate(float(means.mean()), *np.quantile(resampled, [0.025, 0.975]).tolist())


def pass_at(k: int, passed: Sequence[int], samples: int) -> Estimate:
    """The chance that one of k samples passes, without bias, from how many of each prompt's `samples` did."""
    return _share([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed])
