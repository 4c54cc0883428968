"""The rewards that `reward.fn` can name. They have TRL's form, and judge the model's last message."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from postrain.errors import PostrainError

Completions = Sequence[str | list[dict[str, Any]]]
_RUNS_CODE = re.compile(r"\b(eval|exec)\(|\bsympy\b")  # SymPy parses text by evaluating it


def _texts(completions: Completions) -> list[str]:
    return [completion if isinstance(completion, str) else completion[-1]["content"] for completion in completions]


def _final(text: Any) -> str:
    """GSM8K writes its final answer on a last line, after four number signs."""
    text = int(text) if isinstance(text, float) and text.is_integer() else text  # as pandas stores 18
    return (match[1] if (match := re.search(r"####([^\n]*)\s*$", str(text))) else str(text)).strip()


def exact_match(completions: Completions, answer: list[Any]) -> list[float]:
    return [float(text.strip() == _final(right)) for text, right in zip(_texts(completions), answer, strict=True)]


def regex(completions: Completions, answer: list[Any], pattern: str) -> list[float]:
    """1 if the pattern occurs. If it has a group, that of its last match must also be the answer."""
    rewards = []
    for text, right in zip(_texts(completions), answer, strict=True):
        last = [None, *re.finditer(pattern, text, re.DOTALL)][-1]
        rewards.append(float(last is not None and (not last.groups() or (last[1] or "").strip() == _final(right))))
    return rewards


def math(completions: Completions, answer: list[Any], truncated: Sequence[bool] = ()) -> list[float]:
    """1 if the final answer is mathematically equal to the reference. A reasoning block is not searched.

    A completion that was cut off may still be inside one, and gets 0.
    """
    from math_verify import parse, verify

    rewards = []
    for text, right, cut in zip_longest(_texts(completions), map(_final, answer), truncated):
        if not (reference := parse(right if right.count("$") > 1 or "\\boxed" in right else f"${right.strip('$')}$")):
            raise ValueError(f"the answer {right!r:.60} is not mathematics that math-verify can read")
        said = text.rpartition("</think>")[2]
        rewards.append(float(not cut and verify(reference, parse(_final(said)) or parse(said))))
    return rewards


@cache
def gym_scorer(task: str, generator: str = "{}") -> Callable[..., float]:
    """`generator` is the task's settings in JSON. Some scorers take their tolerance from them."""
    from reasoning_gym.factory import create_dataset

    scorer = create_dataset(task, **json.loads(generator)).score_answer
    if _RUNS_CODE.search(inspect.getsource(inspect.getmodule(scorer) or scorer)):
        raise PostrainError(
            f"reasoning-gym may run the model's answer as code to score {task}. Choose another reward.fn."
        )
    return scorer


def reasoning_gym(
    completions: Completions, answer: list[Any], metadata: list[dict[str, Any]], generator: str
) -> list[float]:
    """The task's own score, of the last <answer> block if there is one."""
    rewards = []
    for text, right, about in zip(_texts(completions), answer, metadata, strict=True):
        said = [text.rpartition("</think>")[2], *re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)][-1]
        rewards.append(
            gym_scorer(about["source_dataset"], generator)(said.strip(), {"answer": right, "metadata": about})
        )
    return rewards


def digit_share(completions: Completions) -> list[float]:
    """The share of characters that are digits: a task that a random model can learn in seconds."""
    return [sum(character in "0123456789" for character in text) / max(1, len(text)) for text in _texts(completions)]


BUILT_IN: dict[str, Callable[..., list[float]]] = {
    fn.__name__: fn for fn in (exact_match, regex, math, reasoning_gym, digit_share)
}
