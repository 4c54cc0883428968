"""Samples a step's groups of episodes, and works out their advantages."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean, pstdev, stdev
from typing import Any

from postrain.algo.advantages import group_advantages, overlong_share
from postrain.algo.recipe import Recipe
from postrain.cluster.engines import Engines
from postrain.config import Config
from postrain.samples import Decoding, Request, Sample, derive_seed
from postrain.tasks.prompts import Prompt
from postrain.tasks.task import Episode, Task

Group = tuple[Episode, ...]
Metrics = dict[str, float]
_REPEAT_TOKENS = 4


@contextmanager
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    """Adds to the phase's time."""
    start, key = time.perf_counter(), f"time/{phase}"
    yield
    metrics[key] = metrics.get(key, 0) + time.perf_counter() - start


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]
    position: int  # in the stream of prompts, after this batch
    metrics: Metrics


@dataclass(frozen=True)
class Collector:
    config: Config
    task: Task
    engines: Engines

    def play(
        self, prompts: Sequence[Prompt], copies: int, temperature: float, occasion: int | str, times: Metrics
    ) -> list[Group]:
        rollout, seed = self.config.rollout, self.config.run.seed
        groups = [
            [Request(prompt.ids, derive_seed(seed, occasion, number * copies + i)) for i in range(copies)]
            for number, prompt in enumerate(prompts)
        ]
        decoding = Decoding(temperature, rollout.top_p, rollout.max_tokens, self.task.tokenizer.stop_ids)
        with timed(times, "rollout"):
            completions = self.engines.generate(groups, decoding)
        with timed(times, "reward"):
            episodes = self.task.judge([prompt for prompt in prompts for _ in range(copies)], completions)
        return list(batched(episodes, copies))

    def collect(self, step: int, position: int, resample: int) -> Batch:
        """Up to `resample` more rounds replace groups whose rewards are all equal. The metrics cover all rounds."""
        rollout, played, too_long, times = self.config.rollout, list[Group](), 0, Metrics()
        for attempt in range(1 + resample):
            drawn = self.task.prompts.draw(position, rollout.prompts_per_step)
            occasion = f"{step}.{attempt}" if attempt else step
            played += self.play(drawn.prompts, rollout.group_size, rollout.temperature, occasion, times)
            position, too_long = drawn.position, too_long + drawn.too_long
            if sum(not _agrees(group) for group in played) >= rollout.prompts_per_step:
                break
        kept = sorted(played, key=_agrees)[: rollout.prompts_per_step] if attempt else played
        metrics = summarize(played) | {"prompts/sampled": len(played), "prompts/too_long": too_long}
        completions = [episode.completion for group in played for episode in group]
        metrics["staleness"] = step - 1 - min(completion.policy_version for completion in completions)
        metrics["tokens_per_s/rollout"] = sum(len(completion.ids) for completion in completions) / times["time/rollout"]
        return Batch([episode for group in kept for episode in group], position, metrics | times)

    def weigh(self, episodes: Sequence[Episode], recipe: Recipe) -> tuple[list[Sample], Metrics]:
        """With a KL penalty in the reward this calls the trainer."""
        rollout, objective, metrics = self.config.rollout, recipe.objective, Metrics()
        samples = [Sample(episode.prompt.ids, episode.completion, 0.0) for episode in episodes]
        lengths = [len(episode.completion.ids) for episode in episodes]
        overlong = [overlong_share(length, rollout.max_tokens, objective.overlong_tokens) for length in lengths]
        rewards = [e.reward - self.config.algo.overlong_penalty * o for e, o in zip(episodes, overlong, strict=True)]
        penalties = [0.0] * len(samples)
        if recipe.kl_in_reward:
            distances = self.engines.on_batch("kl_to_base", samples)
            penalties, metrics["kl"] = [recipe.kl_in_reward * kl for kl in distances], sum(distances) / sum(lengths)
        groups = zip(batched(rewards, rollout.group_size), batched(penalties, rollout.group_size), strict=True)
        advantages = [pair for group in groups for pair in group_advantages(*group, objective.scale_advantages)]
        return [
            replace(s, advantage=a, kl_advantage=kl) for s, (a, kl) in zip(samples, advantages, strict=True)
        ], metrics


def _agrees(group: Group) -> bool:
    return len({episode.reward for episode in group}) == 1


def _standard_error(groups: list[list[float]]) -> float:
    """Of the mean. Prompts differ, so the samples of a group are not independent."""
    values = [value for group in groups for value in group]
    between = stdev(map(fmean, groups)) / math.sqrt(len(groups)) if len(groups) > 1 else 0.0
    return max(between, pstdev(values) / math.sqrt(len(values)))


def _repetition(ids: list[int]) -> float:
    stretches = [tuple(ids[i : i + _REPEAT_TOKENS]) for i in range(len(ids) - _REPEAT_TOKENS + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def summarize(groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group]
    rewards = [episode.reward for episode in episodes]
    truncated = [[float(episode.completion.finish_reason == "length") for episode in group] for group in groups]
    return {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards),
        "reward/min": min(rewards),
        "reward/max": max(rewards),
        "reward/error": _standard_error([[episode.reward for episode in group] for group in groups]),
        "reward/zero_variance": fmean(map(_agrees, groups)),
        "length/mean": fmean(len(episode.completion.ids) for episode in episodes),
        "length/truncated": fmean(map(fmean, truncated)),
        "length/truncated_error": _standard_error(truncated),
        "repetition": fmean(_repetition(episode.completion.ids) for episode in episodes),
    }


def as_record(episode: Episode, sample: Sample) -> dict[str, Any]:
    completion = episode.completion
    return {
        "prompt": episode.prompt.content,
        "completion": episode.text,
        "prompt_ids": episode.prompt.ids,
        "completion_ids": completion.ids,
        "logprobs": completion.logprobs,
        "reward": episode.reward,
        "advantage": sample.advantage,
        "finish_reason": completion.finish_reason,
        "policy_version": completion.policy_version,
    }
