"""Calls reward functions as TRL or verl would, and adds up what they return."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched
from typing import Any

from postrain.config import Config, listed
from postrain.errors import PostrainError
from postrain.tasks.builtin_rewards import BUILT_IN, gym_scorer
from postrain.tasks.episode import Episode
from postrain.tasks.reward_pool import Pool
from postrain.tasks.reward_worker import Outcome
from postrain.tasks.rows import Prompt

_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}
_PATIENCE = 3  # batches in a row with too many failures


class Reward:
    def __init__(self, config: Config) -> None:
        self._config, self._generator, self._bad_batches = config.reward, json.dumps(config.data.generator), 0
        self._names = listed(config.reward.fn)
        self._weights = config.reward.weights or [1.0] * len(self._names)
        short = [name.rpartition(":")[2] for name in self._names]
        self._labels = [label if short.count(label) == 1 else f"{label}_{i}" for i, label in enumerate(short, 1)]
        self._pool = Pool(self._names, config.reward.workers, config.reward.timeout_s)

    def _row(self, function: int, prompt: Prompt) -> dict[str, Any]:
        """The arguments that come from the data."""
        columns, answer = prompt.columns, prompt.answer
        if self._pool.signatures[function].per_sample:
            source = columns.get("data_source") or prompt.source
            return {
                "data_source": source,
                "ground_truth": answer,
                "extra_info": columns.get("extra_info") or dict(columns),
            }
        return prompt.row(self._names[function] in BUILT_IN or self._config.answer_column is not None)

    def check(self, prompt: Prompt) -> None:
        """Refuses a row that a function could not be called with."""
        if taken := prompt.columns.keys() & _TRL_ARGUMENTS:
            raise PostrainError(f"{prompt.where}: rename the column {min(taken)}; the reward has such an argument.")
        for function, (name, signature) in enumerate(zip(self._names, self._pool.signatures, strict=True)):
            row = self._row(function, prompt)
            own = {"solution_str"} if signature.per_sample else _TRL_ARGUMENTS
            if missing := [key for key in signature.required if key not in {*row, *own} and name not in BUILT_IN]:
                raise PostrainError(
                    f"{prompt.where} has no {missing[0]}, which reward.fn={name} needs. It has {list(row)}."
                )
            if self._needs_answer(function):
                self._check_answer(prompt, name)
            if name == "reasoning_gym":
                if not isinstance(about := row.get("metadata"), dict) or "source_dataset" not in about:
                    raise PostrainError(f"{prompt.where} is not from reasoning-gym, as reward.fn={name} needs.")
                gym_scorer(about["source_dataset"], self._generator)

    def _needs_answer(self, function: int) -> bool:
        name, signature = self._names[function], self._pool.signatures[function]
        if name in BUILT_IN:
            return name in ("exact_match", "math") or (
                name == "regex" and re.compile(self._config.pattern or "").groups > 0
            )
        if signature.per_sample:
            return "ground_truth" in signature.required
        return "answer" in signature.required and self._config.answer_column is not None

    def _check_answer(self, prompt: Prompt, name: str) -> None:
        # verl's schema may well say that a row has no ground truth.
        if prompt.answer is None and (
            name in BUILT_IN or self._config.answer_column or "reward_model" not in prompt.columns
        ):
            raise PostrainError(
                f"{prompt.where} has no {self._config.answer_column or 'answer'}, which reward.fn={name} needs. "
                "reward.answer_column names another column."
            )
        if name in BUILT_IN and isinstance(prompt.answer, list | dict):
            raise PostrainError(f"{prompt.where}: reward.fn={name} needs one answer, not {prompt.answer!r:.60}.")

    def _calls(self, function: int, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        signature, rows = self._pool.signatures[function], [self._row(function, each.prompt) for each in episodes]
        if signature.per_sample:
            calls = [row | {"solution_str": each.text} for row, each in zip(rows, episodes, strict=True)]
        else:
            call: dict[str, Any] = {name: [row.get(name) for row in rows] for name in set[str]().union(*rows)}
            call["prompts"] = [each.prompt.content for each in episodes]
            call["completions"] = [
                each.text if isinstance(each.prompt.content, str) else each.messages for each in episodes
            ]
            call["completion_ids"] = [each.completion.ids for each in episodes]
            if self._names[function] in BUILT_IN:
                call["truncated"] = [each.completion.finish_reason == "length" for each in episodes]
                call["pattern"], call["generator"] = self._config.pattern, self._generator
                call["completions"] = [each.messages for each in episodes]
            calls = [call]
        return [
            {k: v for k, v in call.items() if signature.accepted is None or k in signature.accepted} for call in calls
        ]

    def _outcomes(self, function: int, episodes: Sequence[Episode]) -> list[Outcome]:
        """If a call fails as a whole, each sample gets one of its own, so that only the culprit is lost."""
        result = self._pool.call(function, self._calls(function, episodes), len(episodes))
        if not isinstance(result, str):
            return result
        return [result] if len(episodes) == 1 else [self._outcomes(function, [each])[0] for each in episodes]

    def _scored(self, episode: Episode, outcomes: Sequence[Outcome]) -> Episode:
        total, parts, failure = 0.0, dict(episode.parts), None
        for name, label, weight, outcome in zip(self._names, self._labels, self._weights, outcomes, strict=True):
            if isinstance(outcome, str):
                failure = failure or f"reward.fn={name} {outcome}, for {episode.prompt.where}."
            else:
                total += weight * outcome.get("score", 0.0)
                parts |= {label if key == "score" else f"{label}/{key}": value for key, value in outcome.items()}
        if not parts and not failure:
            failure = f"Every reward.fn returned None for {episode.prompt.where}."
        return replace(episode, reward=None if failure else total + (episode.reward or 0), parts=parts, failure=failure)

    def __call__(self, episodes: Sequence[Episode], group_size: int) -> list[Episode]:
        """A call to a function covers one group."""
        groups = [[each for each in group if not each.failure] for group in batched(episodes, group_size)]
        groups = list(filter(None, groups))
        with ThreadPoolExecutor(self._config.workers) as threads:
            asked = [threads.map(self._outcomes, [i] * len(groups), groups) for i in range(len(self._names))]
            columns = [iter([outcome for group in results for outcome in group]) for results in asked]
        scored = [
            replace(each, reward=None) if each.failure else self._scored(each, list(map(next, columns)))
            for each in episodes
        ]
        failures = [episode.failure for episode in scored if episode.failure]
        self._bad_batches = self._bad_batches + 1 if len(failures) > self._config.max_failures * len(scored) else 0
        if len(failures) == len(scored):
            raise PostrainError(f"No sample of this batch has a reward. {failures[0]}")
        if self._bad_batches >= _PATIENCE:
            limit = f"reward.max_failures={self._config.max_failures:g}"
            raise PostrainError(
                f"In {_PATIENCE} batches in a row, more than {limit} of the samples failed. {failures[0]}"
            )
        return scored
