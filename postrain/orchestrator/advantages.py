"""Turns a step's scored episodes into the trainer's samples, each with its advantage.

The estimator is `postrain.algo.advantages.group_relative`, or the user's. This module gives it its rewards. A teacher's
part of the advantages is added in the trainer, which has the policy's logprobs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from postrain.algo.advantages import group_relative, kl_parts, overlong_share
from postrain.algo.recipe import Recipe, objective_of
from postrain.cluster.trainers import TrainerGroup
from postrain.config import Config
from postrain.orchestrator.objective_parts import ObjectiveParts
from postrain.samples import Sample, by_episode
from postrain.support.timing import Metrics, timed
from postrain.tasks.episode import Episode
from postrain.tasks.own_objective.advantage import OwnAdvantage
from postrain.tasks.scoring.arrivals import survivors
from postrain.tasks.summary import Group, rewards_of

Advantage = float | list[float]  # an episode's, or that of each token which it has sampled


def compute_advantages(
    groups: Sequence[Group], step: int, config: Config, trainers: TrainerGroup, objective: ObjectiveParts
) -> tuple[list[list[Sample]], Metrics]:
    """Returns the samples of the episodes that have a reward, by group, and `kl` if the reward has a KL term."""
    recipe = Recipe.at(config, step)
    scored = list(filter(None, map(survivors, groups)))
    kl_penalties, metrics = _kl_penalties(scored, recipe, trainers)
    remaining = iter(kl_penalties)
    samples = []
    for group in scored:
        advantages = _of_group(group, list(islice(remaining, len(group))), step, config, objective.own_advantage)
        pairs = zip(group, advantages, strict=True)
        samples.append([sample for episode, advantage in pairs for sample in samples_of(episode, *advantage)])
    if objective.teacher_server:
        with timed(metrics, "teacher"):
            logprobs = iter(objective.teacher_server.logprobs([sample for group in samples for sample in group]))
        samples = [[replace(sample, teacher_logprobs=next(logprobs)) for sample in group] for group in samples]
    return samples, metrics


def _of_group(
    group: Group, kl_penalties: list[float], step: int, config: Config, own: OwnAdvantage | None
) -> list[tuple[Advantage, float]]:
    """Returns each episode's advantage, and the part of it that is due to the KL penalty."""
    objective = objective_of(config)
    shares = (
        overlong_share(len(each.completion_ids), config.rollout.max_tokens, objective.overlong_tokens) for each in group
    )
    terms = zip(rewards_of(group), shares, kl_penalties, strict=True)
    rewards = [reward - config.algo.overlong_penalty * share - kl for reward, share, kl in terms]
    if not all(map(math.isfinite, rewards)):  # the trainer then leaves the update out, and the guard reports it
        return [(math.nan, 0.0)] * len(group)
    advantages: Sequence[Advantage]
    if own and len(group) > 1:
        advantages = own(group, rewards, step)
        from_kl = [0.0] * len(group)
    else:
        advantages = group_relative(rewards=rewards, scale=objective.scale_advantages)
        from_kl = kl_parts(rewards, kl_penalties, objective.scale_advantages)
    weight = config.teacher.reward_coef
    return [
        ([weight * each for each in value] if isinstance(value, list) else weight * value, weight * part)
        for value, part in zip(advantages, from_kl, strict=True)
    ]


def samples_of(episode: Episode, advantage: Advantage = 0.0, from_kl: float = 0.0) -> list[Sample]:
    """Returns a sample for each of an episode's sequences, which share its advantage or divide its tokens'."""
    samples = []
    start = 0
    for index, (prompt_ids, completion) in enumerate(episode.sequences):
        end = start + len(completion.sampled)
        own = advantage[start:end] if isinstance(advantage, list) else advantage
        samples.append(Sample(prompt_ids, completion, own, from_kl, continues=index > 0))
        start = end
    return samples


def _kl_penalties(groups: Sequence[Group], recipe: Recipe, trainers: TrainerGroup) -> tuple[list[float], Metrics]:
    """Returns each episode's penalty under `algo.kl.place=reward`, for which the trainer scores the batch twice."""
    if not recipe.kl_in_reward:
        return [0.0] * sum(map(len, groups)), {}
    samples = [sample for group in groups for episode in group for sample in samples_of(episode)]
    divergences = trainers.kl_to_reference(samples)
    tokens = sum(len(sample.completion.sampled) for sample in samples)
    metrics = {"kl": sum(divergence.estimate for divergence in divergences) / tokens}
    # Only the log-ratio gives the KL's gradient as a reward. k2 and k3 also punish a completion that has become too
    # rare, which makes it rarer still.
    log_ratios = [sum(divergences[index].log_ratio for index in episode) for episode in by_episode(samples)]
    return [recipe.kl_in_reward * log_ratio for log_ratio in log_ratios], metrics
