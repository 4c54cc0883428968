"""Mean reward, pass@k and differences, with 95% intervals that treat the prompts as the independent draws.

Where rows are copies of one prompt, `prompts` gives them the same key, and together they are one draw.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

from postrain.algo.reward_scale import safe_unit

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
Keys = Sequence[Hashable] | None


class Estimate(NamedTuple):
    """A mean, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


def _by_prompt(values: Sequence[float], prompts: Keys) -> list[list[float]]:
    copies = defaultdict(list)
    for prompt, value in zip(prompts or range(len(values)), values, strict=True):
        copies[prompt].append(value)
    return list(copies.values())


def _effective_draws(values: Sequence[float], prompts: Keys) -> float:
    """Returns Kish's effective sample size: the number of prompts, or less if some of them weigh more than others."""
    return len(values) ** 2 / sum(len(copies) ** 2 for copies in _by_prompt(values, prompts))


def _wilson_interval(values: Sequence[float], prompts: Keys) -> Estimate:
    """Returns the mean of values from 0 to 1, with Wilson's score interval.

    That interval is cautious for values between 0 and 1, and not empty where all are equal. SciPy has it only for whole
    numbers of successes and draws, and here both can be fractions.
    """
    draws = _effective_draws(values, prompts)
    share = fmean(values)
    pull = _Z**2 / draws
    middle = share + pull / 2
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return Estimate(share, max(0, (middle - half) / (1 + pull)), min(1, (middle + half) / (1 + pull)))


def mean_reward(groups: Sequence[Sequence[float]], prompts: Keys = None) -> Estimate:
    """Returns the mean over rows of each row's mean reward. `groups` has a list of rewards for each row.

    The interval is Wilson's if all rewards are 0 or 1, and otherwise a percentile bootstrap's, with a fixed seed.
    """
    unit = safe_unit(max(abs(reward) for group in groups for reward in group))
    means = [fmean(reward / unit for reward in group) for group in groups]
    if all(reward in (0, 1) for group in groups for reward in group):
        return _wilson_interval(means, prompts)
    return Estimate(*(end * unit for end in _bootstrap_interval(means, prompts)))


def _bootstrap_interval(means: Sequence[float], prompts: Keys) -> Estimate:
    # scipy.stats.bootstrap refuses a single prompt, and SciPy would be a dependency for these lines alone.
    copies = _by_prompt(means, prompts)
    sums = np.array(list(map(sum, copies)))
    counts = np.array(list(map(len, copies)))
    generator = np.random.default_rng(0)
    draws = (generator.choice(len(copies), len(copies)) for _ in range(_RESAMPLES))
    resampled = [sums[draw].sum() / counts[draw].sum() for draw in draws]
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(float(np.mean(means)), low, high)


def pass_at(k: int, passed: Sequence[int], samples: int, prompts: Keys = None) -> Estimate:
    """Returns the unbiased estimate of pass@k: the chance that at least one of `k` samples of a row passes.

    `passed` says for each row how many of its `samples` passed.
    """
    return _wilson_interval([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in passed], prompts)


def paired_difference(
    groups: Sequence[Sequence[float]], others: Sequence[Sequence[float]], prompts: Keys = None
) -> Estimate:
    """Returns the mean over rows of how much higher the mean reward is in `groups` than in `others`.

    If all rewards are 0 or 1, the interval is Bonett and Price's, which counts one more gain and one more loss. It is
    thus not empty where no prompt has changed. Otherwise it is a bootstrap's over the rows' differences.
    """
    rewards = [reward for group in (*groups, *others) for reward in group]
    unit = safe_unit(max(map(abs, rewards)))
    pairs = zip(groups, others, strict=True)
    changes = [fmean(each / unit for each in own) - fmean(each / unit for each in other) for own, other in pairs]
    if not all(reward in (0, 1) for reward in rewards):
        limit = sys.float_info.max
        return Estimate(*(max(-limit, min(end * unit, limit)) for end in _bootstrap_interval(changes, prompts)))
    draws = _effective_draws(changes, prompts)
    middle = draws * fmean(changes) / (draws + 2)
    square = (draws * fmean(change**2 for change in changes) + 2) / (draws + 2)
    half = _Z * math.sqrt((square - middle**2) / (draws + 2))
    return Estimate(fmean(changes), max(-1, middle - half), min(1, middle + half))
