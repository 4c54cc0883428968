"""Credit assignment: turns scored episodes into the trainer's samples, each with its advantage."""

from collections.abc import Sequence
from itertools import islice

from postrain.algo.advantages import group_advantages, overlong_share
from postrain.algo.recipe import Recipe
from postrain.cluster.engines import Engines
from postrain.config import Config
from postrain.samples import Divergence, Sample
from postrain.tasks.summary import Group, rewards_of


def compute_advantages(
    groups: Sequence[Group], recipe: Recipe, config: Config, engines: Engines
) -> tuple[list[list[Sample]], dict[str, float]]:
    """The episodes that have a reward, by group. With a KL penalty in the reward this calls the trainer."""
    rollout = config.rollout
    objective = recipe.objective
    metrics: dict[str, float] = {}
    scored = [[episode for episode in group if not episode.failure] for group in groups]
    samples = [Sample(episode.prompt.ids, episode.completion, 0.0) for group in scored for episode in group]
    divergences = [Divergence(0.0, 0.0)] * len(samples)
    if recipe.kl_in_reward:
        divergences = engines.on_batch("kl_to_base", samples)
        tokens = sum(len(sample.completion.sampled) for sample in samples)
        metrics["kl"] = sum(divergence.estimate for divergence in divergences) / tokens
    # Only the log-ratio gives the KL's gradient as a reward. k2 and k3 also punish a completion that has become too
    # rare, which makes it rarer still.
    penalties = (recipe.kl_in_reward * divergence.log_ratio for divergence in divergences)
    weighed = []
    for group in filter(None, scored):
        overlong = [overlong_share(len(e.completion.ids), rollout.max_tokens, objective.overlong_tokens) for e in group]
        rewards = [r - config.algo.overlong_penalty * o for r, o in zip(rewards_of(group), overlong, strict=True)]
        advantages = group_advantages(rewards, list(islice(penalties, len(group))), objective.scale_advantages)
        weighed.append([Sample(e.prompt.ids, e.completion, *pair) for e, pair in zip(group, advantages, strict=True)])
    return weighed, metrics
