"""Turns a step's scored episodes into the trainer's samples, each with its advantage.

The estimator itself is `postrain.algo.advantages.group_advantages`. This module gives it its rewards and penalties.
"""

from collections.abc import Sequence
from itertools import islice

from postrain.algo.advantages import group_advantages, overlong_share
from postrain.algo.recipe import Recipe
from postrain.cluster.trainers import TrainerGroup
from postrain.config import Config
from postrain.samples import Sample, by_episode
from postrain.support.timing import Metrics
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arrivals import survivors
from postrain.tasks.summary import Group, rewards_of


def compute_advantages(
    groups: Sequence[Group], recipe: Recipe, config: Config, trainers: TrainerGroup
) -> tuple[list[list[Sample]], Metrics]:
    """Returns the samples of the episodes that have a reward, by group, and `kl` if the reward has a KL term."""
    scored = list(filter(None, map(survivors, groups)))
    kl_penalties, metrics = _kl_penalties(scored, recipe, trainers)
    remaining = iter(kl_penalties)
    samples = []
    for group in scored:
        rewards = _less_overlong_penalty(group, recipe, config)
        advantages = group_advantages(rewards, list(islice(remaining, len(group))), recipe.objective)
        pairs = zip(group, advantages, strict=True)
        samples.append([sample for episode, advantage in pairs for sample in _samples_of(episode, *advantage)])
    return samples, metrics


def _samples_of(episode: Episode, advantage: float, from_kl: float = 0.0) -> list[Sample]:
    """Returns a sample for each of an episode's sequences, which share its advantage."""
    return [
        Sample(prompt_ids, completion, advantage, from_kl, continues=index > 0)
        for index, (prompt_ids, completion) in enumerate(episode.sequences)
    ]


def _less_overlong_penalty(group: Group, recipe: Recipe, config: Config) -> list[float]:
    """Returns the group's rewards, less DAPO's penalty for completions that come near `rollout.max_tokens`."""
    shares = [
        overlong_share(len(episode.completion_ids), config.rollout.max_tokens, recipe.objective.overlong_tokens)
        for episode in group
    ]
    rewards = zip(rewards_of(group), shares, strict=True)
    return [reward - config.algo.overlong_penalty * share for reward, share in rewards]


def _kl_penalties(groups: Sequence[Group], recipe: Recipe, trainers: TrainerGroup) -> tuple[list[float], Metrics]:
    """Returns each episode's penalty under `algo.kl.place=reward`, for which the trainer scores the batch twice."""
    if not recipe.kl_in_reward:
        return [0.0] * sum(map(len, groups)), {}
    samples = [sample for group in groups for episode in group for sample in _samples_of(episode, 0.0)]
    divergences = trainers.kl_to_base(samples)
    tokens = sum(len(sample.completion.sampled) for sample in samples)
    metrics = {"kl": sum(divergence.estimate for divergence in divergences) / tokens}
    # Only the log-ratio gives the KL's gradient as a reward. k2 and k3 also punish a completion that has become too
    # rare, which makes it rarer still.
    log_ratios = [sum(divergences[index].log_ratio for index in episode) for episode in by_episode(samples)]
    return [recipe.kl_in_reward * log_ratio for log_ratio in log_ratios], metrics
