"""Samples and scores the groups of episodes for one step, or for one evaluation."""

import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from postrain import signals
from postrain.cluster.object_store import StoredRoutes
from postrain.cluster.samplers import Replica
from postrain.config import Config
from postrain.monitor.console import say
from postrain.orchestrator.carry_over import CarryOver
from postrain.orchestrator.cohorts import Cohorts
from postrain.orchestrator.episode_pool import OnGroup, sample_episodes
from postrain.orchestrator.episodes import EpisodeFunction, SamplingPolicy, episode_function
from postrain.orchestrator.eval_metrics import eval_metrics
from postrain.orchestrator.sample_records import Record, eval_records
from postrain.samples import Completion, Decoding, derive_seed
from postrain.support.progress import progress
from postrain.support.timing import Metrics, timed
from postrain.tasks.data.prompts import PromptBatch
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arguments import TrainerState, trainer_state
from postrain.tasks.scoring.arrivals import survivors
from postrain.tasks.sequences import TokenSequence
from postrain.tasks.summary import Group, agrees, summarize
from postrain.tasks.task import Task

EVALUATION = "eval"
_OF_REWARD = re.compile(r"^reward/(?!failed)|/reward(_low|_high)?$")


@dataclass(frozen=True)
class Batch:
    """One step's scored episodes: `rollout.prompts_per_step` groups of `rollout.group_size`."""

    groups: list[Group]
    position: int  # in the stream of prompts, after this batch
    metrics: Metrics
    carried: tuple[int, ...] = ()  # the places before `position` whose groups are in no batch yet


@dataclass(frozen=True)
class Evaluation:
    """The held-out prompts' samples, as the lines of their file, and the `eval/` metrics."""

    records: list[Record]
    metrics: Metrics


@dataclass
class Collector:
    """Draws prompts, has the replicas sample episodes on them with the adapter that they hold, and scores those.

    With `rollout.carry_over`, it keeps groups from one `collect` to the next, until `drop_carried`.
    """

    config: Config
    task: Task
    replicas: Sequence[Replica]
    check_stop: Callable[[], None] = signals.raise_if_pending  # raises to end the sampling
    # The seconds that the last sampling took, by its label. Episodes end in bursts, so their count tells no time left.
    _last_seconds: dict[str, float] = field(default_factory=dict)
    _carry_over: CarryOver | None = None
    _cohorts: Cohorts = field(default_factory=Cohorts)

    def collect(self, step: int, position: int, resample: int, carried: Sequence[int] = ()) -> Batch:
        """Returns a step's batch, from the prompts at the places `carried` and those after `position`.

        Up to `resample` more rounds replace groups whose rewards are all equal, which is DAPO's dynamic sampling.
        The metrics cover all rounds.
        """
        rollout = self.config.rollout
        if rollout.carry_over and not self._carry_over:
            self._carry_over = CarryOver(self.config, self.replicas, self.check_stop)
        carry_over = self._carry_over
        tokens_before = carry_over.sampled_tokens if carry_over else 0
        under_way = set(carry_over.places if carry_over else ())
        unbegun = tuple(place for place in carried if place not in under_way)
        state = self._trainer_state(step - 1)
        sampled: list[Group] = []
        too_long = 0
        times = Metrics()
        for attempt in range(1 + resample):
            count = carry_over.room(step) if carry_over else rollout.prompts_per_step
            drawn = self.task.prompts.draw(position, count, unbegun)
            for prompt in drawn.prompts:
                self.task.reward.check(prompt)
            if carry_over:
                self._cohorts.begin(step, (place for place in drawn.places if place >= position))
                sampled += self._first_groups(carry_over, step, drawn, state, times)
            else:
                occasion = f"{step}.{attempt}" if attempt else step
                sampled += self.sample_groups(
                    drawn.prompts, rollout.group_size, rollout.temperature, occasion, state, times
                )
            position = drawn.position
            unbegun = drawn.carried
            too_long += drawn.too_long
            if sum(not agrees(group) for group in sampled) >= rollout.prompts_per_step:
                break
        if attempt and carry_over:  # a group's round depends on its length, and must not decide whether it is surplus
            random.Random(derive_seed(self.config.run.seed, "surplus", step)).shuffle(sampled)
        kept = sorted(sampled, key=agrees)[: rollout.prompts_per_step] if attempt else sampled
        episodes = [episode for group in sampled for episode in survivors(group)]
        completions = [sequence.completion for episode in episodes for sequence in episode.sequences]
        metrics = self._without_empty_rewards(summarize(sampled)) | {
            "prompts/sampled": len(sampled),
            "prompts/too_long": too_long,
            "staleness": step - 1 - min(completion.policy_version for completion in completions),
            "tokens_per_s/rollout": sum(len(completion.sampled) for completion in completions) / times["time/rollout"],
        }
        if not carry_over:
            return Batch(kept, position, metrics | times, unbegun)
        cohort = self._without_empty_rewards(self._cohorts.pop(step - rollout.carry_over_steps))
        metrics |= {f"cohort/{name}": value for name, value in cohort.items()}
        metrics["staleness_min"] = step - 1 - max(max(each.versions or [each.policy_version]) for each in completions)
        metrics["tokens_per_s/rollout"] = (carry_over.sampled_tokens - tokens_before) / times["time/rollout"]
        return Batch(kept, position, metrics | times, carry_over.places + unbegun)

    def drop_carried(self) -> None:
        """Cancels the groups that are under way. The next `collect` begins them again, if it is given their places."""
        if self._carry_over:
            self._carry_over.close()
            self._carry_over = None
            self._cohorts = Cohorts()

    def evaluate(self, finished_steps: int) -> Evaluation:
        """Samples and scores one episode on each held-out prompt."""
        times = Metrics()
        prompts = self.task.prompts
        with timed(times, "eval"):
            state = self._trainer_state(finished_steps)
            groups = self.sample_groups(prompts.held_out, 1, self.config.eval.temperature, EVALUATION, state, {})
        return Evaluation(
            eval_records(groups, prompts), times | self._without_empty_rewards(eval_metrics(prompts, groups))
        )

    def sample_groups(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        temperature: float,
        occasion: int | str,
        state: TrainerState,
        times: Metrics,
    ) -> list[Group]:
        """Samples a group of episodes on each prompt, and scores each group as soon as it has ended.

        `occasion` seeds the episodes, and is `EVALUATION` unless they are for training. Reward functions get `state`.
        """
        count = len(prompts) * group_size
        seeds = [derive_seed(self.config.run.seed, occasion, number) for number in range(count)]
        seeded = list(zip(prompts, batched(seeds, group_size), strict=True))
        training = occasion != EVALUATION
        play = self._episode_function(temperature, count, training)
        ended: list[int] = []

        async def episode(policy: SamplingPolicy, prompt: Prompt, seed: int) -> Episode:
            played = await play(policy, prompt, seed)
            ended.append(seed)
            return played

        def sample(on_group: OnGroup) -> None:
            limits = self.config.rollout.dp, self.config.env.concurrency, self.config.rollout.max_sequences
            sample_episodes(self.replicas, episode, seeded, on_group, self.check_stop, *limits)

        return self._sample_and_score(sample, lambda: len(ended), len(prompts), group_size, training, state, times)

    def _first_groups(
        self, carry_over: CarryOver, step: int, drawn: PromptBatch, state: TrainerState, times: Metrics
    ) -> list[Group]:
        """Begins groups on the drawn prompts, and returns the scored batch that ends first, in the stream's order."""
        rollout = self.config.rollout
        size = rollout.group_size
        episode = self._episode_function(rollout.temperature, len(drawn.prompts) * size, training=True)
        places: list[int] = []

        def sample(on_group: OnGroup) -> None:
            def take(place: int, group: Group) -> None:
                on_group(len(places), group)
                places.append(place)

            try:
                carry_over.sample(step, drawn, episode, take)
            except BaseException:
                self.drop_carried()
                raise

        groups = self._sample_and_score(
            sample, lambda: len(places) * size, rollout.prompts_per_step, size, True, state, times
        )
        by_place = dict(zip(places, groups, strict=True))
        for place, group in by_place.items():
            self._cohorts.add(place, [_with_routes_put_away(episode, training=False) for episode in group])
        return [by_place[place] for place in sorted(places)]

    def _episode_function(self, temperature: float, episodes: int, training: bool) -> EpisodeFunction:
        rollout = self.config.rollout
        decoding = Decoding(temperature, rollout.top_p, rollout.max_tokens, self.task.tokenizer.stop_ids)
        play = episode_function(self.task, decoding, episodes)

        async def episode(policy: SamplingPolicy, prompt: Prompt, seed: int) -> Episode:
            return _with_routes_put_away(await play(policy, prompt, seed), training)

        return episode

    def _sample_and_score(
        self,
        sample: Callable[[OnGroup], None],
        ended: Callable[[], int],
        batch_groups: int,
        group_size: int,
        training: bool,
        state: TrainerState,
        times: Metrics,
    ) -> list[Group]:
        """Scores the groups that `sample` hands over by index, while it runs. `ended` counts its episodes so far."""
        count = batch_groups * group_size
        label = "Sampling" if training else "Evaluating"
        with self.task.reward.scoring(batch_groups, state, training, warn=say) as scoring:
            began = time.monotonic()
            with (
                timed(times, "rollout"),
                progress(label, lambda: (ended(), count), "episodes", self._last_seconds.get(label)),
            ):
                sample(scoring.add_group)
            self._last_seconds[label] = time.monotonic() - began
            with timed(times, "reward"), progress("Scoring", lambda: (scoring.answered(), count), "samples"):
                groups: list[Group] = [*scoring.finish()]
        if failures := [episode.failure for group in groups for episode in group if episode.failure]:
            say(f"{len(failures)} of {count} samples have no reward, and are left out. {failures[0]}")
        return groups

    def _without_empty_rewards(self, metrics: Metrics) -> Metrics:
        """Leaves out the rewards' statistics in a distillation that has no reward, where they would all be 0."""
        return {name: value for name, value in metrics.items() if self.config.has_reward or not _OF_REWARD.search(name)}

    def _trainer_state(self, finished_steps: int) -> TrainerState:
        epoch = finished_steps * self.config.rollout.prompts_per_step / self.task.prompts.epoch
        return trainer_state(self.config, finished_steps, epoch)


def _with_routes_put_away(episode: Episode, training: bool) -> Episode:
    """Moves an episode's routes into the object store, or drops them if nothing trains on it."""

    def put_away(completion: Completion) -> Completion:
        routes = completion.routes
        return replace(completion, routes=StoredRoutes(routes) if training and routes is not None else None)

    more = tuple(TokenSequence(ids, put_away(completion)) for ids, completion in episode.more_sequences)
    return replace(episode, completion=put_away(episode.completion), more_sequences=more)
