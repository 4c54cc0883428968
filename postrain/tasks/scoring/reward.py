"""Scores a batch's episodes with the reward functions, and adds up what those return."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from postrain.config import Config, listed
from postrain.errors import PostrainError
from postrain.support.cache import leave
from postrain.tasks.builtin_rewards.judge import JUDGE, Judge, note_of_use, with_rubric_text
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arguments import Binding, TrainerState
from postrain.tasks.scoring.arrivals import ArrivingGroups
from postrain.tasks.scoring.calls import Caller
from postrain.tasks.scoring.function import Outcome, RewardSetup
from postrain.tasks.scoring.groups import score_groups
from postrain.tasks.summary import Group
from postrain.tasks.user_calls import in_a_thread
from postrain.tasks.workers.messages import snapshots_for
from postrain.tasks.workers.pool import Pool

_PATIENCE = 3  # batches in a row with too many failures


@dataclass(frozen=True)
class ScoredEpisode(Episode):
    info: dict[str, Any] = field(default_factory=dict)  # what the functions returned or logged beside numbers


class BatchScoring(NamedTuple):
    """The scoring of one batch, while it is under way."""

    add_group: Callable[[int, Group], None]  # takes a group and its index in the batch, and returns at once
    finish: Callable[[], list[Sequence[ScoredEpisode]]]  # raises if so many have failed that the run should stop
    answered: Callable[[], int]  # about how many samples all functions have been through


class Reward:
    """The run's reward functions, which run side by side in processes of their own.

    A batch is scored while it is sampled:

        with reward.scoring(len(prompts), state, training=True, warn=print) as scoring:
            ...  # scoring.add_group(index, episodes) as each group ends
            groups = scoring.finish()  # each episode has a reward or a failure
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._bad_batches = 0
        self._names = listed(config.reward.fn)
        self._weights = config.reward.weights or [1.0] * len(self._names)
        short = [name.rpartition(":")[2] for name in self._names]
        self._labels = [label if short.count(label) == 1 else f"{label}_{i}" for i, label in enumerate(short, 1)]
        self._judge = with_rubric_text(config.judge)
        setup = RewardSetup(self._names, snapshots_for(self._names), self._judge, config.reward.timeout_s)
        self._pool = Pool(setup, config.reward.workers)
        try:
            signatures = zip(self._names, self._pool.descriptions, strict=True)
            self._bindings = [Binding(name, signature, config) for name, signature in signatures]
            if config.reward.pattern and not any(binding.may_match_pattern for binding in self._bindings):
                raise PostrainError("reward.pattern needs reward.fn=regex, or a wrapper of postrain.rewards.regex.")
        except PostrainError:
            self.close()
            raise

    @property
    def labels(self) -> list[str]:
        """The functions' names in an episode's `parts`."""
        return self._labels

    def start_workers(self) -> None:
        """Starts the workers that a step's groups will need, in the background. Async functions share theirs."""
        if not all(binding.signature.is_async for binding in self._bindings):
            self._pool.start_ahead(min(self._config.reward.workers, self._config.rollout.prompts_per_step))

    def close(self) -> None:
        """Ends the workers and the programs that they started. It may be called again, and from any thread."""
        self._pool.close()

    def check(self, prompt: Prompt) -> None:
        """Refuses a row that a function could not be called with."""
        for binding in self._bindings:
            binding.check(prompt)

    def check_judge(self) -> None:
        """Has the judge, if there is one, score a made-up sample. Raises if the server is away or refuses."""
        if JUDGE in self._names:
            judge = Judge(self._judge, self._config.reward.timeout_s)
            in_a_thread(lambda: asyncio.run(judge.check())).result()
            leave(note_of_use(self._config.judge))

    @contextmanager
    def scoring(
        self, groups: int, state: TrainerState, training: bool, warn: Callable[[str], None]
    ) -> Iterator[BatchScoring]:
        """Scores a batch of so many groups in the background. Leaving the block ends the calls that still run."""
        arriving = ArrivingGroups(groups)
        callers = [
            Caller(self._pool, function, binding, self._config.reward, state, arriving, warn)
            for function, binding in enumerate(self._bindings)
        ]

        def outcomes_of(caller: Caller) -> Iterator[Outcome]:
            with closing(caller):
                return chain.from_iterable(score_groups(caller, arriving))

        def finish() -> list[Sequence[ScoredEpisode]]:
            for function in as_completed(functions):
                function.result()  # the first error ends the others' calls
            outcomes = [function.result() for function in functions]
            scored = [[self._scored(episode, outcomes) for episode in group] for group in arriving.in_order()]
            self._require_enough(list(chain.from_iterable(scored)), training)
            return list(scored)

        with ThreadPoolExecutor() as threads:
            try:
                functions = [threads.submit(outcomes_of, caller) for caller in callers]
                yield BatchScoring(arriving.add, finish, lambda: min((each.answered for each in callers), default=0))
            finally:
                arriving.abandon()
                for caller in callers:
                    caller.cancel()

    def _scored(self, episode: Episode, outcomes: Sequence[Iterator[Outcome]]) -> ScoredEpisode:
        """Takes the next outcome of each function, unless the episode has failed and so has none."""
        if episode.failure:
            return ScoredEpisode(**vars(replace(episode, reward=None)))
        return self._add_up(episode, [next(function) for function in outcomes])

    def _add_up(self, episode: Episode, outcomes: Sequence[Outcome]) -> ScoredEpisode:
        where = episode.prompt.where
        parts = dict(episode.parts)
        info = {}
        terms = []
        failure = None
        for name, label, weight, outcome in zip(self._names, self._labels, self._weights, outcomes, strict=True):
            if isinstance(outcome, str):
                failure = failure or f"reward.fn={name} {outcome}, for {where}."
                continue
            for key, value in outcome.items():
                if not isinstance(value, float):
                    info[f"{label}/{key}"] = value
                elif key == "score":
                    parts[label] = value
                    terms.append(weight * value)
                else:
                    parts[f"{label}/{key}"] = value
        # Not sum(), whose compensated rounding would change the last bit of a resumed run's rewards.
        total = 0.0
        for term in [*terms, episode.reward or 0.0]:
            total += term
        if not terms and not episode.parts and self._config.has_reward:
            failure = failure or f"Every reward.fn returned None for {where}."
        if not math.isfinite(total):
            failure = failure or f"The rewards add up to {total} for {where}. Scale them or reward.weights down."
            parts = {name: value for name, value in parts.items() if math.isfinite(value)}
        scored = ScoredEpisode(**vars(episode))
        return replace(scored, reward=None if failure else total, parts=parts, failure=failure, info=info)

    def _require_enough(self, scored: Sequence[Episode], training: bool) -> None:
        failures = [episode.failure for episode in scored if episode.failure]
        limit = self._config.reward.max_failures
        if training:
            self._bad_batches = self._bad_batches + 1 if len(failures) > limit * len(scored) else 0
        if len(failures) == len(scored):
            raise PostrainError(f"No sample of this batch has a reward. {failures[0]}\nMend that, and resume the run.")
        if training and self._bad_batches >= _PATIENCE:
            raise PostrainError(
                f"In {_PATIENCE} batches in a row, more than reward.max_failures={limit:g} of the samples failed. "
                f"{failures[0]}\nMend that or raise reward.max_failures, and resume the run."
            )
