"""`algo.advantage=file.py:function`: what the function is given, and what it must return."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.support.redaction import redacted
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.own_objective.function import OwnFunction
from postrain.tasks.scoring.function import is_number


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_sampled(episode: Episode) -> list[bool]:
    completions = (sequence.completion for sequence in episode.sequences)
    return [own for completion in completions for own in completion.mask or [True] * len(completion.ids)]


def _aligned_logprobs(episode: Episode) -> list[float]:
    values = (value for sequence in episode.sequences for value in sequence.completion.logprobs)
    return [next(values) if own else 0.0 for own in _is_sampled(episode)]


class OwnAdvantage(OwnFunction):
    key = "algo.advantage"

    def __call__(self, group: Sequence[Episode], rewards: list[float], step: int) -> list[float | list[float]]:
        """Returns for each episode of a group one advantage, or one for each token that it has sampled."""
        masks = list(map(_is_sampled, group))
        offered = {
            "rewards": list(rewards),
            "completion_ids": [episode.completion_ids for episode in group],
            "completion_mask": list(map(list, masks)),
            "rollout_logprobs": list(map(_aligned_logprobs, group)),
            "reward_parts": [episode.parts.copy() for episode in group],
            "finish_reasons": [episode.completion.finish_reason for episode in group],
            "step": step,
        }
        values = _plain(self._call(offered))
        if not isinstance(values, list | tuple) or len(values) != len(group):
            raise self._fault(f"must return a list with an entry for each sample, not {redacted(repr(values)):.80}.")
        return [self._checked(_plain(value), mask, rewards) for value, mask in zip(values, masks, strict=True)]

    def _checked(self, value: Any, mask: list[bool], rewards: list[float]) -> float | list[float]:
        is_per_token = isinstance(value, list | tuple)
        if is_per_token and len(value) != len(mask):
            raise self._fault(f"returned {len(value)} advantages for a sample with {len(mask)} completion_ids.")
        numbers = [each for each, own in zip(value, mask, strict=True) if own] if is_per_token else [value]
        if odd := [each for each in numbers if not is_number(each)]:
            raise self._fault(f"returned {odd[0]!r:.40}, not a finite number, for the rewards {rewards!s:.80}.")
        return list(map(float, numbers)) if is_per_token else float(value)

    def check(self, group_size: int, labels: Sequence[str], prompt: Prompt) -> None:
        """Tries the function on made-up groups: one whose rewards differ, and two whose rewards are all equal."""
        spread = [number / (group_size - 1) for number in range(group_size)]
        for rewards in (spread, [0.0] * group_size, [1.0] * group_size):
            group = [_made_up_episode(prompt, length, reward, labels) for length, reward in enumerate(rewards, 1)]
            try:
                self(group, rewards, step=1)
            except PostrainError as error:
                error.add_note(f"That was a trial before the engines load, with the made-up rewards {rewards!s:.80}.")
                raise


def _made_up_episode(prompt: Prompt, length: int, reward: float, labels: Sequence[str]) -> Episode:
    """It has any part that is asked for, since which parts a reward function returns shows only when it scores."""
    parts = defaultdict(lambda: reward, dict.fromkeys(labels, reward))
    return Episode(prompt, Completion([0] * length, [-1.0] * length, "stop", 0), [], reward, parts)
