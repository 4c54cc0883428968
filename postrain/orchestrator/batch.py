"""Samples and scores a step's groups of episodes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Any

from postrain.cluster.engines import Engines
from postrain.config import Config
from postrain.monitor.console import say
from postrain.orchestrator.episodes import converse
from postrain.samples import Decoding, Request, Sample, derive_seed
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arguments import TrainerState, trainer_state
from postrain.tasks.scoring.reward import ScoredEpisode
from postrain.tasks.summary import Group, agrees, summarize
from postrain.tasks.task import Task

Metrics = dict[str, float]


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Adds to the phase's time."""
    key = f"time/{phase}"
    start = time.perf_counter()
    yield
    metrics[key] = metrics.get(key, 0) + time.perf_counter() - start


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    position: int  # in the stream of prompts, after this batch
    metrics: Metrics


@dataclass(frozen=True)
class Collector:
    config: Config
    task: Task
    engines: Engines

    def play(
        self,
        prompts: Sequence[Prompt],
        copies: int,
        temperature: float,
        occasion: int | str,
        times: Metrics,
        state: TrainerState | None = None,
    ) -> list[Group]:
        """Samples and scores `copies` episodes of each prompt.

        `occasion` seeds them, and is "eval" unless they are for training. Rewards get `state` as `trainer_state`;
        without it they are told the step of the adapter that sampled.
        """
        rollout = self.config.rollout
        seed = self.config.run.seed
        seeds = [
            [derive_seed(seed, occasion, number * copies + i) for i in range(copies)] for number in range(len(prompts))
        ]
        decoding = Decoding(temperature, rollout.top_p, rollout.max_tokens, self.task.tokenizer.stop_ids)
        with timed(times, "rollout"):
            episodes = self._sample(list(zip(prompts, seeds, strict=True)), decoding)
        with timed(times, "reward"):
            state = state or self._state(max(0, *(episode.completion.policy_version for episode in episodes)))
            scored = self.task.reward(episodes, copies, state, training=occasion != "eval", warn=say)
        if failures := [episode.failure for episode in scored if episode.failure]:
            say(f"{len(failures)} of {len(episodes)} samples have no reward, and are left out. {failures[0]}")
        return list(batched(scored, copies))

    def _state(self, finished_steps: int) -> TrainerState:
        epoch = finished_steps * self.config.rollout.prompts_per_step / self.task.prompts.epoch
        return trainer_state(self.config, finished_steps, epoch)

    def _sample(self, groups: list[tuple[Prompt, list[int]]], decoding: Decoding) -> list[Episode]:
        if self.config.env.cls:
            conversations = [[self.task.conversation(prompt, seed) for seed in seeds] for prompt, seeds in groups]
            converse(self.engines, conversations, decoding, self.config.env.timeout_s)
            return [conversation.episode() for group in conversations for conversation in group]
        completions = self.engines.generate([[Request(p.ids, seed) for seed in seeds] for p, seeds in groups], decoding)
        return self.task.single_turns([prompt for prompt, seeds in groups for _ in seeds], completions)

    def collect(self, step: int, position: int, resample: int) -> Batch:
        """Up to `resample` more rounds replace groups whose rewards are all equal. The metrics cover all rounds."""
        rollout = self.config.rollout
        state = self._state(step - 1)
        played: list[Group] = []
        too_long = 0
        times = Metrics()
        for attempt in range(1 + resample):
            drawn = self.task.prompts.draw(position, rollout.prompts_per_step)
            for prompt in drawn.prompts:
                self.task.reward.check(prompt)
            occasion = f"{step}.{attempt}" if attempt else step
            played += self.play(drawn.prompts, rollout.group_size, rollout.temperature, occasion, times, state)
            position = drawn.position
            too_long += drawn.too_long
            if sum(not agrees(group) for group in played) >= rollout.prompts_per_step:
                break
        kept = sorted(played, key=agrees)[: rollout.prompts_per_step] if attempt else played
        metrics = summarize(played) | {"prompts/sampled": len(played), "prompts/too_long": too_long}
        completions = [episode.completion for group in played for episode in group if not episode.failure]
        metrics["staleness"] = step - 1 - min(completion.policy_version for completion in completions)
        metrics["tokens_per_s/rollout"] = (
            sum(len(completion.sampled) for completion in completions) / times["time/rollout"]
        )
        return Batch(kept, position, metrics | times)

    def evaluate(self) -> Metrics:
        times = Metrics()
        with timed(times, "eval"):
            summary = summarize(self.play(self.task.prompts.held_out, 1, self.config.eval.temperature, "eval", {}))
        names = {"reward": "reward/mean", "length": "length/mean", "failed": "reward/failed"}
        return times | {f"eval/{name}": summary[key] for name, key in names.items()}


def records(groups: Sequence[Group], weighed: Sequence[Sequence[Sample]]) -> list[dict[str, Any]]:
    advantages = (sample.advantage for group in weighed for sample in group)
    return [_record(each, None if each.failure else next(advantages)) for group in groups for each in group]


def _record(episode: Episode, advantage: float | None) -> dict[str, Any]:
    completion = episode.completion
    record: dict[str, Any] = {
        "prompt": episode.prompt.content,
        "completion": episode.text,
        "prompt_ids": episode.prompt.ids,
        "completion_ids": completion.ids,
        "logprobs": completion.logprobs,
        "reward": episode.reward,
        "rewards": episode.parts,
        "advantage": advantage,
        "finish_reason": completion.finish_reason,
        "policy_version": completion.policy_version,
    }
    if completion.mask is not None:
        record |= {"messages": episode.messages, "mask": list(map(int, completion.mask))}
    if completion.replaced:
        record["sampled_ids"] = completion.labels
    if isinstance(episode, ScoredEpisode) and episode.info:
        record["info"] = episode.info
    return record | ({"failure": episode.failure} if episode.failure else {})
