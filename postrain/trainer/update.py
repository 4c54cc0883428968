"""The gradient of one minibatch."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from postrain.algo.attribution import TERMS, shares, squared_norms
from postrain.algo.loss import Tokens, sequence_weights, token_losses
from postrain.algo.recipe import Recipe
from postrain.samples import Sample, by_episode
from postrain.store.frozen_adapters import REFERENCE, TEACHER
from postrain.trainer.packing import Pack
from postrain.trainer.policy import Policy


def _summed_entropy(policy: Policy, skipped: Sequence[Sample]) -> float:
    """Sums the entropy over the tokens of samples that need no gradient.

    The sampler's negative logprobs estimate it for free, unless top-p has cut the distribution's tail off.
    """
    if skipped and policy.config.rollout.top_p < 1:
        return policy.summed_entropy(skipped)
    return -sum(value for sample in skipped for value in sample.completion.logprobs)


def _learns_from_advantages_alone(policy: Policy, recipe: Recipe) -> bool:
    if recipe.is_sft or recipe.kl_in_loss or recipe.entropy or recipe.teacher:
        return False
    return policy.own_loss is None or policy.own_loss.needs_advantages


class Minibatch:
    """The samples of one optimizer update, packed, with the old, reference and teacher's logprobs that they need.

    Make all of a step's minibatches before its first update, as making one scores it under the current adapter. The
    `first` one skips that pass, and learns its old logprobs as it runs.
    """

    def __init__(self, policy: Policy, samples: Sequence[Sample], recipe: Recipe, first: bool) -> None:
        self.policy = policy
        self.recipe = recipe
        config = policy.config
        lengths = [len(sample.completion.sampled) for sample in samples]
        episodes = by_episode(samples)  # an episode counts once, however many sequences it has
        totals = [sum(lengths[index] for index in episode) for episode in episodes]
        of_episodes = sequence_weights(totals, recipe.objective.normalize, config.rollout.max_tokens)
        weights = [weight for weight, episode in zip(of_episodes, episodes, strict=True) for _ in episode]
        skip = config.trainer.skip_zero_advantage and _learns_from_advantages_alone(policy, recipe)
        needed = [not skip or sample.has_advantage for sample in samples]
        if not any(needed):  # one group still measures the mismatch
            needed = [index < config.rollout.group_size for index in range(len(samples))]
        self.weights = list(compress(weights, needed))
        self.packs = policy.my_packs(list(compress(samples, needed)))
        self.all_tokens = sum(lengths)
        self.tokens = sum(compress(lengths, needed))
        self.skipped_entropy = _summed_entropy(policy, list(compress(samples, [not kept for kept in needed])))
        self.old = {} if first else policy.logprobs(self.packs)
        self.reference = policy.logprobs_as(REFERENCE, self.packs) if recipe.kl_in_loss else {}
        self.teacher = policy.logprobs_as(TEACHER, self.packs) if config.teacher.adapter else {}

    def backward(self) -> dict[str, float]:
        """Adds to this rank's gradients. Every rank returns the whole minibatch's metrics."""
        sums: list[dict[str, Tensor]] = []
        self.policy.run(self.packs, lambda pack, hidden: self._loss(pack, hidden, sums), backward=True)
        packs = self.policy.collect([{name: value.item() for name, value in pack.items()} for pack in sums])
        names = dict.fromkeys(name for pack in packs for name in pack)  # an empty pack has none of a user's metrics
        totals = {name: sum(pack.get(name, 0.0) for pack in packs) for name in names}
        metrics = {
            "loss": totals.pop("loss"),
            "entropy": (totals.pop("entropy") + self.skipped_entropy) / self.all_tokens,
        }
        if self.recipe.is_sft:
            return metrics
        return {
            **shares({term: totals.pop(f"square/{term}") for term in TERMS}),
            **metrics,
            "skipped_share": 1 - self.tokens / self.all_tokens,
            **{name: total / self.tokens for name, total in totals.items()},
        }

    def _loss(self, pack: Pack, hidden: Tensor, sums: list[dict[str, Tensor]]) -> Tensor:
        recipe = self.recipe
        samples = pack.samples
        regularized = bool(recipe.kl_in_loss or recipe.kl_in_reward or recipe.entropy)
        logprobs, entropy, slopes = self.policy.head.score(hidden, pack.labels, regularized, bool(recipe.entropy))
        old_logprobs = self.old.setdefault(pack, logprobs.detach())
        advantages = pack.per_token([sample.advantage for sample in samples])
        of_teacher: dict[str, Tensor] = {}
        if recipe.teacher:
            log_ratio = of_teacher["teacher/kl"] = old_logprobs - self._teacher_logprobs(pack)
            advantages = advantages - recipe.teacher * log_ratio
        tokens = Tokens(
            lengths=pack.lengths,
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=old_logprobs,
            rollout_logprobs=logprobs.new_tensor([value for sample in samples for value in sample.completion.logprobs]),
            advantages=advantages,
            reference_logprobs=self.reference.get(pack),
        )
        terms, metrics = token_losses(tokens, recipe, self.policy.own_loss)
        weights = pack.per_token([self.weights[index] for index in pack.indices])
        losses = {name: (values * weights).sum() for name, values in terms.items()}
        from_kl = pack.per_token([sample.kl_advantage for sample in samples])
        squares = squared_norms(losses, tokens, slopes, torch.where(advantages == 0, 0.0, from_kl / advantages))
        loss = sum(losses.values(), logprobs.new_zeros(()))
        metrics |= of_teacher | {"loss": loss.detach(), "entropy": entropy.detach()}
        metrics |= {f"square/{term}": square for term, square in zip(TERMS, squares, strict=True)}
        sums.append({name: values.sum() for name, values in metrics.items()})
        return loss

    def _teacher_logprobs(self, pack: Pack) -> Tensor:
        if pack in self.teacher:
            return self.teacher[pack]
        return pack.per_token([sample.teacher_logprobs or [] for sample in pack.samples])
