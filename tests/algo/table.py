"""A policy that is a table of logits, small enough to list all of its completions.

It stands in for the model alone. Advantages, skipping, packs, the head, the loss and its weights are the product's.
"""

import math
from collections import Counter
from contextlib import contextmanager
from itertools import combinations_with_replacement
from types import SimpleNamespace

import torch
from transformers import TopPLogitsWarper

from postrain.algo.recipe import Recipe
from postrain.config import Config, changed
from postrain.orchestrator.advantages import compute_advantages
from postrain.orchestrator.objective_parts import ObjectiveParts
from postrain.samples import Completion
from postrain.store.frozen_adapters import REFERENCE, TEACHER
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.own_objective.advantage import OwnAdvantage
from postrain.tasks.own_objective.loss import OwnLoss
from postrain.trainer.head import Head
from postrain.trainer.policy import Policy
from postrain.trainer.trainer import Trainer
from postrain.trainer.update import Minibatch

# Token 0 ends a completion. Row 0 of a table is for the first token, and row t for the one after token t.
COMPLETIONS = [(0,), *((first, second) for first in (1, 2) for second in range(3))]
MAX_TOKENS = 2
_PROMPT = Prompt("", [0], {}, "the table")


def random_table(seed, size=1.0):
    return size * torch.randn(3, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def token_logprobs(logprobs, ids):
    return logprobs[[0, *ids[:-1]], list(ids)]


def chances(logprobs):
    """Of each of `COMPLETIONS`."""
    return torch.stack([token_logprobs(logprobs, ids).sum() for ids in COMPLETIONS]).exp()


def visits(logprobs):
    """How often a completion uses each row."""
    return torch.cat([logprobs.new_ones(1), logprobs[0, 1:].exp()])


def gradient(function, logits):
    leaf = logits.detach().clone().requires_grad_()
    return torch.autograd.grad(function(leaf), leaf)[0]


class _Head(Head):
    _score_chunk = Head._score_with_pytorch  # as on a GPU. The CPU's kernel takes no float64.

    def logits(self, hidden):
        return hidden


class _Adapter:
    def __init__(self, logits, base, teacher):
        self.logits = logits.clone().requires_grad_()
        self.frozen = {REFERENCE: base, TEACHER: teacher}
        self.role = None
        self.ranks = SimpleNamespace(dp_size=1, dp_rank=0, layout=SimpleNamespace(tp=1), device=torch.device("cpu"))
        self.spec = SimpleNamespace(architecture=None)

    @contextmanager
    def acting_as(self, role):
        self.role = role
        yield
        self.role = None


class _Policy(Policy):
    @property
    def head(self):
        return _Head(None, 3, 1.0, self.config.rollout.temperature, self.config.rollout.top_p, 256)

    def run(self, packs, finish, backward):
        with torch.set_grad_enabled(backward):
            for pack in packs:
                table = self.lora.frozen.get(self.lora.role, self.lora.logits)
                loss = finish(pack, table[pack.input_ids[0, pack.positions]])
                if backward:
                    loss.backward()

    def collect(self, results):
        return results


class Table(Trainer):
    """A trainer, and the driver's handle on it. Settings are dotted keys with `__` for the dot."""

    def __init__(self, logits, base=None, teacher=None, **settings):
        values = {"rollout.max_tokens": MAX_TOKENS, "rollout.group_size": 2, "trainer.share_prompts": False}
        self.config = changed(Config(), values | {key.replace("__", "."): value for key, value in settings.items()})
        self.recipe = Recipe.at(self.config, 1)
        self.lora = _Adapter(logits, base, teacher)
        algo = self.config.algo
        own_loss = OwnLoss(algo.loss) if ".py:" in algo.loss else None
        self.objective = ObjectiveParts(OwnAdvantage(algo.advantage) if ".py:" in algo.advantage else None, own_loss)
        if own_loss:
            own_loss.check(MAX_TOKENS)

    @property
    def policy(self):
        return _Policy(None, self.lora, self.config, self.objective.own_loss)

    def sampled_from(self, logits):
        scaled = logits.detach() / self.config.rollout.temperature
        top_p = self.config.rollout.top_p
        return (TopPLogitsWarper(top_p)(None, scaled) if top_p < 1 else scaled).log_softmax(-1)

    def learn(self, groups, reward, sampler=None, moved=None):
        """The direction of one update on groups of completions, and its metrics.

        `sampler` has the logits that sampled them. `moved` are the logits after the step's earlier updates.
        """
        start = self.lora.logits
        logprobs = self.sampled_from(start if sampler is None else sampler)

        def episode(ids):
            completion = Completion(list(ids), token_logprobs(logprobs, ids).tolist(), "stop", 0)
            return Episode(_PROMPT, completion, [], reward(ids))

        episodes = [list(map(episode, group)) for group in groups]
        scored, metrics = compute_advantages(episodes, 1, self.config, self, self.objective)
        minibatch = Minibatch(self.policy, [s for group in scored for s in group], self.recipe, first=moved is None)
        updated = self.lora.logits = (start if moved is None else moved).detach().clone().requires_grad_()
        metrics |= minibatch.backward()
        self.lora.logits = start
        return -updated.grad, metrics

    def expected_update(self, reward=lambda ids: 0.5, sampler=None, moved=None):
        """The mean direction over every group that can be sampled."""
        chance = chances(self.sampled_from(self.lora.logits if sampler is None else sampler))
        chance = {ids: value for ids, value in zip(COMPLETIONS, chance.tolist(), strict=True) if value}
        total = torch.zeros_like(self.lora.logits)
        for group in combinations_with_replacement(chance, self.config.rollout.group_size):
            orders = math.factorial(len(group)) / math.prod(map(math.factorial, Counter(group).values()))
            total += orders * math.prod(map(chance.get, group)) * self.learn([group], reward, sampler, moved)[0]
        return total
