"""Which columns hold the prompt and the answer, and what a prompt must look like."""

from collections.abc import Iterable, Mapping
from typing import Any

from postrain.config import DataConfig
from postrain.errors import PostrainError
from postrain.tasks.text import Messages

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "label", "ground_truth", "solution")
MAX_NESTING = 32
_ROLES = ("system", "developer", "user", "assistant", "tool")  # chat templates silently leave out any other


def _find(wanted: str, names: Iterable[str]) -> str | None:
    """In any case, but exactly if possible."""
    found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return wanted if wanted in found else next(iter(found), None)


def prompt_column(names: list[str], config: DataConfig) -> str | None:
    candidates = [config.prompt_column] if config.prompt_column else PROMPT_COLUMNS
    return next((name for wanted in candidates if (name := _find(wanted, names))), None)


def _at_path(value: Any, path: str) -> Any:
    if not isinstance(value, Mapping):
        return None
    if name := _find(path, value):
        return value[name]
    first, _, rest = path.partition(".")
    return _at_path(value[name], rest) if rest and (name := _find(first, value)) else None


def answer_of(row: Mapping[str, Any], columns: list[str], chosen: str | None) -> Any:
    """The source's columns decide, so that a row without an answer does not fall back to another column."""
    present = (path for path in ANSWER_COLUMNS if _find(path, columns) or _find(path.partition(".")[0], columns))
    return _at_path(row, path) if (path := chosen or next(present, None)) else None


def check_nesting(row: Any, where: str) -> None:
    level = [row]
    for _ in range(MAX_NESTING):
        containers = (value.values() if isinstance(value, dict) else value for value in level)
        if not (level := [inner for each in containers for inner in each if isinstance(inner, dict | list)]):
            return
    raise PostrainError(f"{where} is nested more than {MAX_NESTING} levels deep.")


def checked_messages(value: Any, where: str, what: str) -> Messages:
    if not isinstance(value, list) or not value:
        raise PostrainError(f"{where}: {what} must be text or a list of messages, not {value!r:.60}.")
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise PostrainError(f'{where}: message {number} of {what} needs a "role" and a "content" that are text.')
        if message["role"] not in _ROLES:
            raise PostrainError(f"{where}: message {number} has the role {message['role']!r}, not one of {_ROLES}.")
    if value[-1]["role"] == "assistant":
        raise PostrainError(f"{where}: {what} ends with the assistant's message, which the model would see. Remove it.")
    # Parquet gives every message the keys of all others.
    return [{key: item for key, item in message.items() if item is not None} for message in value]


def as_content(value: Any, where: str, config: DataConfig, chat: bool) -> str | Messages:
    if isinstance(value, str) and value.strip():
        if not (chat or config.chat or config.template_args) and config.system_prompt is None:
            return value
        value = [{"role": "user", "content": value}]
    messages = checked_messages(value, where, "prompt")
    if config.system_prompt is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": config.system_prompt}, *messages]
    return messages
