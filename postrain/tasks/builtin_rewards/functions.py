"""The rewards that `reward.fn` can name. They have TRL's form, and judge the model's last message."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from postrain.errors import PostrainError
from postrain.tasks.builtin_rewards.answers import after_reasoning, references, same_number
from postrain.tasks.builtin_rewards.math_answers import is_right

Completions = Sequence[str | list[dict[str, Any]]]
ENDINGS = "postrain_endings"  # the keyword that has an `Ending` for each completion
_RUNS_CODE = re.compile(r"\b(eval|exec)\(|\bsympy\b")  # SymPy parses text by evaluating it


class Ending(NamedTuple):
    """What a built-in needs to judge a completion's last turn, beside its text."""

    truncated: bool = False
    in_reasoning: bool = False  # it ends in a reasoning block, which the chat template may have opened
    earlier_turns: str = ""  # with which the completion of a plain-text prompt begins
    text: str = ""
    pattern: str | None = None  # reward.pattern, which as a keyword would clash with a wrapper's own


class _Turn(NamedTuple):
    text: str
    answer: str | None  # the part after the reasoning; None if that never ends
    truncated: bool


def _text(completion: str | list[dict[str, Any]]) -> str:
    if isinstance(completion, str):
        return completion
    own = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return own[-1].get("content") or ""


def _ending_of(text: str, endings: Sequence[Ending]) -> Ending:
    """Finds a completion by its text, for a wrapper that passes on some completions but all of its **kwargs."""
    for ending in endings:
        if text in (ending.text, ending.earlier_turns + ending.text):
            return ending
    raise ValueError("the columns are for other completions. Select the same entries from each list in **kwargs")


def _last_turns(completions: Completions, columns: Mapping[str, Any]) -> list[_Turn]:
    texts = list(map(_text, completions))
    endings = columns.get(ENDINGS) or [Ending(cut) for cut in columns.get("truncated") or [False] * len(texts)]
    if len(endings) != len(texts):
        endings = [_ending_of(text, endings) for text in texts]
    turns = []
    for text, ending in zip(texts, endings, strict=True):
        own = text if text == ending.text else text.removeprefix(ending.earlier_turns)
        turns.append(_Turn(own, None if ending.in_reasoning else after_reasoning(own), ending.truncated))
    return turns


def _matches(said: str | None, answer: Any) -> bool:
    return any(said is not None and (said.strip() == right or same_number(said, right)) for right in references(answer))


def exact_match(completions: Completions, answer: Sequence[Any], **columns: Any) -> list[float]:
    """Gives 1 if the text after any reasoning is the answer, or the same number in another spelling, and else 0.

    A completion is a text, or a list of messages of which the assistant's last counts. `answer` has one entry for each.

    >>> exact_match(completions=["<think>42 * 100</think> 4,200", "It is 4200."], answer=["4200", "4200"])
    [1.0, 0.0]
    """
    turns = zip(_last_turns(completions, columns), answer, strict=True)
    return [float(_matches(turn.answer, right)) for turn, right in turns]


def regex(
    completions: Completions, answer: Sequence[Any] | None = None, pattern: str | None = None, **columns: Any
) -> list[float]:
    """Gives 1 if the pattern occurs, and else 0. If it has a group, that of its last match must also be the answer.

    An answer is looked for after the reasoning, unless the pattern itself has the reasoning's marks. In a run,
    `pattern` defaults to `reward.pattern`.

    >>> regex(completions=["Answer: 7", "Answer: 8"], answer=["7", "7"], pattern="Answer: ([0-9]+)")
    [1.0, 0.0]
    """
    if not isinstance(pattern, str) and columns.get(ENDINGS):  # a list is a column of that name
        pattern = columns[ENDINGS][0].pattern
    if pattern is None:
        raise TypeError("regex needs a pattern. Pass one, or set reward.pattern and pass on **kwargs")
    compiled = re.compile(pattern, re.DOTALL)
    if compiled.groups and answer is None:
        raise TypeError("regex needs an answer for the pattern's group")
    rewards = []
    answers = [None] * len(completions) if answer is None else answer
    for turn, right in zip(_last_turns(completions, columns), answers, strict=True):
        text = turn.answer if compiled.groups and not re.search(r"think\\?>", pattern) else turn.text
        last = None if turn.answer is None else [None, *compiled.finditer(text or "")][-1]
        if compiled.groups:
            rewards.append(float(_matches(None if last is None else last[1] or "", right)))
        else:
            rewards.append(float(last is not None))
    return rewards


def math(
    completions: Completions, answer: Sequence[Any], truncated: Sequence[bool] = (), **columns: Any
) -> list[float]:
    """Gives 1 if the last answer after any reasoning is mathematically equal to the reference.

    A completion that was cut off might have gone on to another answer, and gets 0.

    >>> math(completions=[r"<think>Is it 2?</think> It is \\boxed{0.5}."], answer=["1/2"])
    [1.0]
    """
    turns = _last_turns(completions, columns | {"truncated": truncated})
    pairs = zip(["" if turn.truncated else turn.answer or "" for turn in turns], answer, strict=True)
    return [float(any(is_right(text, each) for each in references(right))) for text, right in pairs]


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
    completions: Completions, answer: list[Any], metadata: list[dict[str, Any]], generator: str, **columns: Any
) -> list[float]:
    """Gives the task's own score for the text after any reasoning, or for the last <answer> block in that."""
    rewards = []
    for turn, right, about in zip(_last_turns(completions, columns), answer, metadata, strict=True):
        if turn.answer is None:
            rewards.append(0.0)
            continue
        blocks = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", turn.answer, re.DOTALL)
        said = [turn.answer, *blocks][-1].strip()
        if isinstance(right, str) and same_number(said, right):
            said = right
        rewards.append(gym_scorer(about["source_dataset"], generator)(said, {"answer": right, "metadata": about}))
    return rewards


def digit_share(completions: Completions) -> list[float]:
    """Gives the share of characters that are digits: a task that a random model can learn in seconds."""
    texts = [turn.text for turn in _last_turns(completions, {})]
    return [sum(character in "0123456789" for character in text) / max(1, len(text)) for text in texts]


BUILT_IN: dict[str, Callable[..., list[float]]] = {
    fn.__name__: fn for fn in (exact_match, regex, math, reasoning_gym, digit_share)
}
