"""The gradient of one minibatch."""

from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from postrain.algo.attribution import TERMS, shares, squared_norms
from postrain.algo.loss import Tokens, sequence_weights, token_losses
from postrain.algo.recipe import Recipe
from postrain.samples import Sample, by_episode
from postrain.trainer.packing import Pack
from postrain.trainer.policy import Policy


def _summed_entropy(policy: Policy, skipped: Sequence[Sample]) -> float:
    """Sums the entropy over the tokens of samples that need no gradient.

    The sampler's negative logprobs estimate it for free, unless top-p has cut the distribution's tail off.
    """
    if skipped and policy.config.rollout.top_p < 1:
        return policy.summed_entropy(skipped)
    return -sum(value for sample in skipped for value in sample.completion.logprobs)


class Minibatch:
    """The samples of one optimizer update, packed, with the old and reference logprobs that their loss needs.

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
        skip = config.trainer.skip_zero_advantage and not (recipe.kl_in_loss or recipe.entropy)
        needed = [not skip or sample.advantage != 0 for sample in samples]
        if not any(needed):  # one group still measures the mismatch
            needed = [index < config.rollout.group_size for index in range(len(samples))]
        self.weights = list(compress(weights, needed))
        self.packs = policy.my_packs(list(compress(samples, needed)))
        self.all_tokens = sum(lengths)
        self.tokens = sum(compress(lengths, needed))
        self.skipped_entropy = _summed_entropy(policy, list(compress(samples, [not kept for kept in needed])))
        self.old = {} if first else policy.logprobs(self.packs)
        with policy.lora.switched_off():
            self.reference = policy.logprobs(self.packs) if recipe.kl_in_loss else {}

    def backward(self) -> dict[str, float]:
        """Adds to this rank's gradients. Every rank returns the whole minibatch's metrics."""
        sums: list[dict[str, Tensor]] = []
        self.policy.run(self.packs, lambda pack, hidden: self._loss(pack, hidden, sums), backward=True)
        packs = self.policy.collect([{name: value.item() for name, value in pack.items()} for pack in sums])
        totals = {name: sum(pack[name] for pack in packs) for name in packs[0]}
        return {
            **shares({term: totals.pop(f"square/{term}") for term in TERMS}),
            "loss": totals.pop("loss"),
            "entropy": (totals.pop("entropy") + self.skipped_entropy) / self.all_tokens,
            "skipped_share": 1 - self.tokens / self.all_tokens,
            **{name: total / self.tokens for name, total in totals.items()},
        }

    def _loss(self, pack: Pack, hidden: Tensor, sums: list[dict[str, Tensor]]) -> Tensor:
        recipe = self.recipe
        samples = pack.samples
        regularized = bool(recipe.kl_in_loss or recipe.kl_in_reward or recipe.entropy)
        logprobs, entropy, slopes = self.policy.head.score(hidden, pack.labels, slopes=regularized)
        tokens = Tokens(
            lengths=pack.lengths,
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=self.old.setdefault(pack, logprobs.detach()),
            rollout_logprobs=logprobs.new_tensor([value for sample in samples for value in sample.completion.logprobs]),
            advantages=pack.per_token([sample.advantage for sample in samples]),
            reference_logprobs=self.reference.get(pack),
        )
        terms, metrics = token_losses(tokens, recipe)
        weights = pack.per_token([self.weights[index] for index in pack.indices])
        losses = {name: (values * weights).sum() for name, values in terms.items()}
        kl_fraction = pack.per_token([s.kl_advantage / s.advantage if s.advantage else 0.0 for s in samples])
        squares = squared_norms(losses, tokens, slopes, kl_fraction)
        loss = sum(losses.values(), logprobs.new_zeros(()))
        metrics |= {"loss": loss.detach(), "entropy": entropy.detach()}
        metrics |= {f"square/{term}": square for term, square in zip(TERMS, squares, strict=True)}
        sums.append({name: values.sum() for name, values in metrics.items()})
        return loss
