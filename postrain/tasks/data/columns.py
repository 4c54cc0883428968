"""Which columns hold the prompt and the answer."""

import math
from collections.abc import Mapping
from typing import Any

from postrain.config import DataConfig
from postrain.errors import PostrainError
from postrain.tasks.chat.messages import decode_if_json
from postrain.tasks.column_names import find_column, first_of

QUESTION_COLUMNS = ("question", "problem")
PROMPT_COLUMNS = ("prompt", "messages", *QUESTION_COLUMNS, "conversations")
CONVERSATION_COLUMNS = ("messages", "conversations")
COMPLETION_COLUMNS = ("completion", "response", "output", "solution", "answer")
ANSWER_COLUMNS = ("answer", "label", "ground_truth", "solution")
VERL_ANSWER = "reward_model.ground_truth"
MAX_NESTING = 32
_ABSENT = object()


def prompt_column(names: list[str], config: DataConfig) -> str | None:
    """Returns the column that holds the prompt: `data.prompt_column`, or else the first of the usual names."""
    return first_of([config.prompt_column] if config.prompt_column else PROMPT_COLUMNS, names)


def completion_column(names: list[str], config: DataConfig) -> str | None:
    """Returns the column that SFT trains on after the prompt, in the same way."""
    return first_of([config.completion_column] if config.completion_column else COMPLETION_COLUMNS, names)


def _at_path(value: Any, path: str) -> Any:
    value = decode_if_json(value)
    if not isinstance(value, Mapping):
        return _ABSENT
    if name := find_column(path, value):
        return value[name]
    first, _, rest = path.partition(".")
    return _at_path(value[name], rest) if rest and (name := find_column(first, value)) else _ABSENT


def has_path(row: Mapping[str, Any], path: str) -> bool:
    return _at_path(row, path) is not _ABSENT


def is_nan_at(row: Mapping[str, Any], path: str | None) -> bool:
    value = _at_path(row, path) if path else None
    return isinstance(value, float) and math.isnan(value)


def answer_at(row: Mapping[str, Any], path: str | None) -> Any:
    """Returns the value at a dotted path, or None for a missing answer, which pandas stores as NaN."""
    answer = _at_path(row, path) if path else None
    return None if answer is _ABSENT or is_nan_at(row, path) else answer


def check_nesting(row: Any, where: str) -> None:
    level = [row]
    for _ in range(MAX_NESTING):
        containers = (value.values() if isinstance(value, dict) else value for value in level)
        if not (level := [inner for each in containers for inner in each if isinstance(inner, dict | list)]):
            return
    raise PostrainError(f"{where} is nested more than {MAX_NESTING} levels deep.")
