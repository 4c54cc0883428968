"""Brings the forms in which datasets store a conversation into the one that chat templates read."""

import json
import re
from typing import Any

from postrain.errors import PostrainError

Messages = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")  # chat templates silently leave out any other
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE_KEY = r"""[{,]\s*["'](role|from)["']\s*:\s*["']"""
_KNOWN_SPEAKER = re.compile(rf"""{_ROLE_KEY}({"|".join([*_ROLES, *_SHAREGPT_ROLES])})["']""", re.I)
_STRING_OR_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][]""", re.S)
_DEEPEST_ARGUMENTS = 50
JSON_ADVICE = "Write it with json.dumps. If it is meant as text, make it the content of a user's message."


def resembles_messages(text: str) -> bool:
    """Whether a text is a list of objects with a role, in JSON or nearly so, and nothing else. It may be cut short."""
    if not (_LIST_OF_OBJECTS.match(text) and re.search(_ROLE_KEY, text)):
        return False
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        depth += (token[0] == "[") - (token[0] == "]")
        if depth == 0:
            return not text[token.end() :].strip()
    return True


def is_conversation(text: str) -> bool:
    """Whether a text is meant as messages, unlike `[{"from": "Oslo", "value": 3}]`."""
    return resembles_messages(text) and _KNOWN_SPEAKER.search(text) is not None


def from_json(value: Any, where: str) -> Any:
    """Returns the messages that a text holds in JSON. Any other value is returned as it is."""
    if not (isinstance(value, str) and is_conversation(value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise PostrainError(f"{where}: a list of messages is not valid JSON: {error}. {JSON_ADVICE}") from None


def is_sharegpt(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") is None and isinstance(message.get("from"), str)


def ends_with_assistant(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _renamed(value[-1]).get("role") == "assistant"


def _renamed(message: Any) -> dict[str, Any]:
    """Returns a message with OpenAI's keys, and without the nulls that Parquet gives it for the keys of others."""
    fields = {key: value for key, value in message.items() if value is not None} if isinstance(message, dict) else {}
    if is_sharegpt(message):
        speaker = fields.pop("from")
        fields = {"role": _SHAREGPT_ROLES.get(speaker, speaker), **fields}
    if "value" in fields and "content" not in fields:
        fields["content"] = fields.pop("value")
    return fields


def _joined(parts: list[Any], where: str) -> str:
    for part in parts:
        if isinstance(part, str):
            continue
        kind = part.get("type") or "text" if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS:
            raise PostrainError(f"{where} has a part of the type {kind!r}, but postrain trains on text alone.")
        if not isinstance(part.get("text"), str):
            raise PostrainError(f'{where} has a part without a "text": {part!r:.60}.')
    return "".join(part if isinstance(part, str) else part["text"] for part in parts)


def _checked(value: Any, where: str, number: int, what: str) -> dict[str, Any]:
    message = _renamed(value)
    if "tool_calls" in message:
        calls = message["tool_calls"] = decode_if_json(message["tool_calls"])
        if calls and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise PostrainError(f"{where}: the tool_calls of message {number} must be a list of objects.")
        if calls:
            message.setdefault("content", "")
        else:
            del message["tool_calls"]  # some templates ask only whether the key is there
    if isinstance(message.get("content"), list):
        message["content"] = _joined(message["content"], f"{where}: message {number}")
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise PostrainError(f'{where}: message {number} of {what} needs a "role" and a "content" that are text.')
    if message["role"] not in _ROLES:
        raise PostrainError(f"{where}: message {number} has the role {message['role']!r}, not one of {_ROLES}.")
    return message


def checked_conversation(value: Any, where: str, what: str) -> Messages:
    """Returns messages whose `role` and `content` are text."""
    if not isinstance(value, list) or not value:
        raise PostrainError(f"{where}: {what} must be text or a list of messages, not {value!r:.60}.")
    return [_checked(message, where, number, what) for number, message in enumerate(value, 1)]


def checked_messages(value: Any, where: str, what: str) -> Messages:
    """Returns such messages, which the model can answer."""
    messages = checked_conversation(value, where, what)
    if messages[-1]["role"] == "assistant":
        raise PostrainError(f"{where}: {what} ends with the assistant's message, which the model would see. Remove it.")
    return messages


def decode_if_json(value: Any) -> Any:
    """Returns what a text holds in JSON, as CSV and Parquet files store nested values, or else the value itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def call_arguments(given: Any) -> Any:
    """Returns a tool call's arguments as an object, or as they are given if they are no JSON object of a sane depth."""
    arguments = decode_if_json(given or {})
    level = [arguments]
    for _ in range(_DEEPEST_ARGUMENTS):
        lists = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [inner for each in lists for inner in each]
    return arguments if isinstance(arguments, dict) and not level else given


def without_nulls(value: Any) -> Any:
    """Removes, at every level, the keys that Arrow adds to an object because another one in its column has them."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
