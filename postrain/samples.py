"""What crosses between the loop, the sampler and the trainer: token ids and logprobs, never text."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class Request:
    """Asks for one completion. The same prompt, seed and adapter give the same tokens."""

    prompt_ids: list[int]
    seed: int
    group: int = 0  # names the data-parallel rank. It is the same for a group's requests, as that rank has their prefix


@dataclass(frozen=True)
class Decoding:
    """How tokens are sampled, and when a completion ends."""

    temperature: float
    top_p: float
    max_tokens: int
    stop_ids: tuple[int, ...]


class Routes(Protocol):
    """The experts that the sampler chose, as `[tokens, layers, top_k]`: an array, or a handle that indexes like one."""

    def __len__(self) -> int: ...

    def __getitem__(self, key: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Completion:
    """What follows a prompt: the model's tokens and, in a multi-turn episode, the environment's between them.

    `ids` includes the end-of-sequence token, if one was sampled. `logprobs` has one entry for each sampled token, after
    temperature and top-p. In SFT it has none, and the data's tokens count as sampled. Two turns of two tokens around a
    reply of three are:

        ids       [7, 2,  9, 9, 9,  5, 2]
        mask      [1, 1,  0, 0, 0,  1, 1]
        logprobs  4 entries
    """

    ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "stop" or "length"
    policy_version: int  # the steps that the adapter which sampled it had been trained for; of several, the oldest
    # For the prompt and all of `ids` but the last
    routes: Routes | None = field(default=None, compare=False, repr=False)
    # False for the tokens that an environment added. They are context only, and have no entry in `logprobs`.
    mask: list[bool] | None = None
    # By position in `ids`: the stop tokens that were sampled where the context has the chat template's own instead
    replaced: dict[int, int] = field(default_factory=dict)
    # If it was carried over from one adapter to the next: the version behind each of `logprobs`
    versions: list[int] | None = None

    @property
    def token_versions(self) -> list[int]:
        """The version of the adapter that sampled each token."""
        return self.versions or [self.policy_version] * len(self.logprobs)

    @property
    def labels(self) -> list[int]:
        """The tokens that were sampled, one for each of `logprobs`."""
        return [self.replaced.get(i, self.ids[i]) for i in self.sampled]

    @property
    def sampled(self) -> Sequence[int]:
        """Where in `ids` the model's own tokens are."""
        return range(len(self.ids)) if self.mask is None else [i for i, own in enumerate(self.mask) if own]


@dataclass(frozen=True)
class Sample:
    """One sequence as the trainer gets it, which is a whole episode but for some agents'. Its length has the prompt."""

    prompt_ids: list[int]
    completion: Completion
    advantage: float | list[float]  # of all its sampled tokens, or of each
    kl_advantage: float = 0.0  # the part of `advantage` that comes from a KL penalty in the reward
    continues: bool = False  # it is of the same episode as the sample before
    teacher_logprobs: list[float] | None = None  # a server's, for each sampled token

    @property
    def has_advantage(self) -> bool:
        return any(self.advantage) if isinstance(self.advantage, list) else self.advantage != 0

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.completion.ids)


def by_episode(samples: Sequence[Sample]) -> list[range]:
    """Returns the indices of each episode's samples."""
    starts = [index for index, sample in enumerate(samples) if not sample.continues]
    return [range(*ends) for ends in pairwise([*starts, len(samples)])]


@dataclass(frozen=True)
class Divergence:
    """How far the policy is from the reference on one completion, summed over its tokens."""

    log_ratio: float  # the k1 estimate
    estimate: float  # by algo.kl.estimator


def derive_seed(*parts: int | str) -> int:
    """Returns a seed that depends on nothing but `parts`, so that no random state needs saving."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1
