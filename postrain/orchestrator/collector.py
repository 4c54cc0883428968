"""Samples and scores the groups of episodes for one step, or for one evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

from postrain import signals
from postrain.cluster.object_store import StoredRoutes
from postrain.cluster.samplers import Replica
from postrain.config import Config
from postrain.monitor.console import say
from postrain.orchestrator.episodes import EpisodeFunction, SamplingPolicy, episode_function
from postrain.orchestrator.scheduler import sample_episodes
from postrain.samples import Decoding, derive_seed
from postrain.support.timing import Metrics, timed
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arguments import TrainerState, trainer_state
from postrain.tasks.summary import Group, agrees, summarize
from postrain.tasks.task import Task

EVALUATION = "eval"


@dataclass(frozen=True)
class Batch:
    """One step's scored episodes: `rollout.prompts_per_step` groups of `rollout.group_size`."""

    groups: list[Group]
    position: int  # in the stream of prompts, after this batch
    metrics: Metrics


@dataclass(frozen=True)
class Collector:
    """Draws prompts, has the replicas sample episodes on them with the adapter that they hold, and scores those."""

    config: Config
    task: Task
    replicas: Sequence[Replica]
    check_stop: Callable[[], None] = signals.raise_if_pending  # raises to end the sampling

    def collect(self, step: int, position: int, resample: int) -> Batch:
        """Returns a step's batch, from the prompts after `position`.

        Up to `resample` more rounds replace groups whose rewards are all equal, which is DAPO's dynamic sampling.
        The metrics cover all rounds.
        """
        rollout = self.config.rollout
        state = self._trainer_state(step - 1)
        sampled: list[Group] = []
        too_long = 0
        times = Metrics()
        for attempt in range(1 + resample):
            drawn = self.task.prompts.draw(position, rollout.prompts_per_step)
            for prompt in drawn.prompts:
                self.task.reward.check(prompt)
            occasion = f"{step}.{attempt}" if attempt else step
            sampled += self.sample_groups(
                drawn.prompts, rollout.group_size, rollout.temperature, occasion, state, times
            )
            position = drawn.position
            too_long += drawn.too_long
            if sum(not agrees(group) for group in sampled) >= rollout.prompts_per_step:
                break
        kept = sorted(sampled, key=agrees)[: rollout.prompts_per_step] if attempt else sampled
        completions = [episode.completion for group in sampled for episode in group if not episode.failure]
        metrics = summarize(sampled) | {
            "prompts/sampled": len(sampled),
            "prompts/too_long": too_long,
            "staleness": step - 1 - min(completion.policy_version for completion in completions),
            "tokens_per_s/rollout": sum(len(completion.sampled) for completion in completions) / times["time/rollout"],
        }
        return Batch(kept, position, metrics | times)

    def evaluate(self, finished_steps: int) -> Metrics:
        """Returns the `eval/` metrics of one episode on each held-out prompt."""
        times = Metrics()
        with timed(times, "eval"):
            state = self._trainer_state(finished_steps)
            groups = self.sample_groups(
                self.task.prompts.held_out, 1, self.config.eval.temperature, EVALUATION, state, {}
            )
            summary = summarize(groups)
        names = {"reward": "reward/mean", "length": "length/mean", "failed": "reward/failed"}
        return times | {f"eval/{name}": summary[key] for name, key in names.items()}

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
        rollout = self.config.rollout
        decoding = Decoding(temperature, rollout.top_p, rollout.max_tokens, self.task.tokenizer.stop_ids)
        training = occasion != EVALUATION
        episode = partial(_with_routes_put_away, episode_function(self.task, decoding, count), training)
        with self.task.reward.scoring(len(prompts), state, training, warn=say) as scoring:
            with timed(times, "rollout"):
                sample_episodes(self.replicas, episode, seeded, scoring.add_group, self.check_stop)
            with timed(times, "reward"):
                groups: list[Group] = [*scoring.finish()]
        if failures := [episode.failure for group in groups for episode in group if episode.failure]:
            say(f"{len(failures)} of {count} samples have no reward, and are left out. {failures[0]}")
        return groups

    def _trainer_state(self, finished_steps: int) -> TrainerState:
        epoch = finished_steps * self.config.rollout.prompts_per_step / self.task.prompts.epoch
        return trainer_state(self.config, finished_steps, epoch)


async def _with_routes_put_away(
    play: EpisodeFunction, training: bool, policy: SamplingPolicy, prompt: Prompt, seed: int
) -> Episode:
    """Plays an episode, and moves its routes into the object store, or drops them if nothing trains on it."""
    episode = await play(policy, prompt, seed)
    routes = episode.completion.routes
    kept = StoredRoutes(routes) if training and routes is not None else None
    return replace(episode, completion=replace(episode.completion, routes=kept))
