"""Computes the metrics of a batch of episodes. Those without a reward are counted, and otherwise left out."""

import math
import sys
from collections.abc import Sequence
from statistics import fmean, mean, pstdev, stdev

from postrain.tasks.episode import Episode

Group = Sequence[Episode]
_REPEAT_TOKENS = 4


def rewards_of(group: Group) -> list[float]:
    """Returns the rewards of the episodes that have one."""
    return [episode.reward for episode in group if episode.reward is not None]


def agrees(group: Group) -> bool:
    """Returns whether all of a group's rewards are equal, so that it has no advantages to learn from."""
    return len(set(rewards_of(group))) <= 1


def _mean(values: Sequence[float]) -> float:
    try:
        return fmean(values)
    except OverflowError:  # of their sum; `mean` adds them as fractions
        return mean(values)


def _standard_error(groups: list[list[float]]) -> float:
    """Returns the standard error of the mean, allowing for the samples of a group not being independent."""
    values = [value for group in groups for value in group]
    halves = [_mean(group) / 2 for group in groups]  # a deviation can exceed the largest float
    between = stdev(halves) / math.sqrt(len(groups)) * 2 if len(groups) > 1 else 0.0
    return min(max(between, pstdev(values) / math.sqrt(len(values))), sys.float_info.max)


def _repetition(ids: list[int]) -> float:
    """Returns the share of a completion's 4-grams that occurred before."""
    stretches = [tuple(ids[i : i + _REPEAT_TOKENS]) for i in range(len(ids) - _REPEAT_TOKENS + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def summarize(sampled: Sequence[Group]) -> dict[str, float]:
    """Returns the `reward/*`, `rewards/*`, `length/*`, `tools/*` and `repetition` metrics of scored groups."""
    groups = [scored for group in sampled if (scored := [episode for episode in group if not episode.failure])]
    episodes = [episode for group in groups for episode in group]
    rewards = rewards_of(episodes)
    parts = sorted({name for episode in episodes for name in episode.parts})
    truncated = [[float(episode.completion.finish_reason == "length") for episode in group] for group in groups]
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "reward/error": _standard_error(list(map(rewards_of, groups))),
        "reward/zero_variance": fmean(map(agrees, groups)),
        "reward/failed": sum(map(len, sampled)) - len(episodes),
        **{f"rewards/{name}": _mean([each.parts[name] for each in episodes if name in each.parts]) for name in parts},
        "length/mean": fmean(len(episode.completion_ids) for episode in episodes),
        "length/turns": fmean(sum(m["role"] == "assistant" for m in episode.messages) for episode in episodes),
        "length/truncated": fmean(map(fmean, truncated)),
        "length/truncated_error": _standard_error(truncated),
        "repetition": fmean(_repetition(episode.completion_ids) for episode in episodes),
        **{name: fmean(episode.counts[name] for episode in episodes) for name in episodes[0].counts},
    }
