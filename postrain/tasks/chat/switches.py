"""Refuses an argument of the chat template, such as `enable_thinking` or `tools`, that would change nothing."""

import difflib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from postrain.errors import PostrainError
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.template import Arguments, ChatTemplate

_RESERVED = ("messages", "add_generation_prompt")
_LISTS = ("tools", "documents")
_MAX_REMEMBERED = 4096

# A switch may matter only after reasoning, or beside tools or documents, which the row at hand need not have.
_SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "What time is it?"}
_ANSWER = {"role": "assistant", "content": "Noon.", "reasoning_content": "The sun is high."}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}
_USE_OF_TOOL: Messages = [
    _ANSWER | {"content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "12:00", "name": "clock", "tool_call_id": "call00001"},
]
_CONVERSATIONS: list[Messages] = [
    [QUESTION],
    [_SYSTEM, QUESTION, _ANSWER, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>The sun is high.</think>Noon."}, QUESTION],
    [QUESTION, *_USE_OF_TOOL],
    [QUESTION, *_USE_OF_TOOL, _ANSWER, QUESTION],
]
_PARAMETERS = {"type": "object", "properties": {"zone": {"type": "string", "description": "Where."}}}
TOOL = {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": _PARAMETERS}}
_SURROUNDINGS: list[Arguments] = [{}, {"tools": [TOOL]}, {"documents": [{"title": "Time", "text": "It is noon."}]}]


def _without(arguments: Arguments, name: str) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key != name}


class Switches:
    """Checks a chat template's arguments, by rendering conversations with and without each."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._effective: set[tuple[str, str]] = set()

    def require_known(self, name: str, origin: str) -> None:
        """Refuses a name that the template does not read. `origin` says where it is from."""
        if name in _RESERVED:
            raise PostrainError(f"{origin} has {name}, which postrain itself gives the chat template. Remove it.")
        if name not in self._template.variables:
            raise PostrainError(
                f"{origin} has {name}, which the model's chat template does not use. {self._hint(name)}"
            )

    def require_effect(self, name: str, messages: Messages, arguments: Arguments, origin: str) -> None:
        """Refuses a switch that changes neither this conversation nor any other that is tried."""
        value = arguments[name]
        key = (name, json.dumps(value, default=str))
        if key in self._effective:
            return
        self.require_known(name, origin)
        if not self._has_effect(name, messages, arguments):
            advice = "Check its value against the template." if name in self._names else self._hint(name)
            raise PostrainError(
                f"{origin} has {name}={value!r:.60}, which changes nothing in the model's chat template. {advice}"
            )
        if len(self._effective) < _MAX_REMEMBERED:
            self._effective.add(key)

    def _has_effect(self, name: str, messages: Messages, arguments: Arguments) -> bool:
        value = arguments[name]
        # A value that is the template's default changes nothing, but another value then does.
        if isinstance(value, str) and value in self._template.constants:
            return True
        others: list[Any] = [not value, value + 1] if type(value) in (int, float) else []
        others += [True, False] if isinstance(value, bool | None) or not value else []
        for conversation, rest in self._trials(messages, _without(arguments, name)):
            text = self._template.try_render(conversation, {**rest, name: value})
            alternatives = [rest, *({**rest, name: other} for other in others)]
            if text and any(self._template.try_render(conversation, each) != text for each in alternatives):
                return True
        return False

    def _trials(self, messages: Messages, rest: Arguments) -> Iterator[tuple[Messages, Arguments]]:
        yield messages, rest
        for conversation in _CONVERSATIONS:
            for surrounding in _SURROUNDINGS:
                yield conversation, surrounding
                if rest:
                    yield conversation, {**surrounding, **rest}

    @cached_property
    def _names(self) -> list[str]:
        """Jinja also takes a variable for an input if the template sets it in one branch only. Rendering tells."""
        names = sorted(self._template.variables - {*_RESERVED, *_LISTS})
        names = [name for name in names if not name.endswith("_token")]  # the tokenizer gives those
        return [name for name in names if self._has_effect(name, [QUESTION], {name: True}) or self._is_compared(name)]

    def _is_compared(self, name: str) -> bool:
        words = filter(str.isidentifier, self._template.constants)
        plain = self._template.try_render([QUESTION], {})
        return any(self._template.try_render([QUESTION], {name: word}) != plain for word in words)

    def _hint(self, name: str) -> str:
        if not self._names:
            return "It has no switches, so remove that."
        # A name that is only similar must act on a first turn: `thinking` means enable_thinking, not clear_thinking.
        misspelled = difflib.get_close_matches(name, self._names, cutoff=0.85)
        close = misspelled or difflib.get_close_matches(name, list(filter(self._acts_at_once, self._names)), cutoff=0.5)
        return (f"Did you mean {close[0]}? " if close else "") + f"Its switches are: {', '.join(self._names)}."

    def _acts_at_once(self, name: str) -> bool:
        on, off = (self._template.try_render([QUESTION], {name: value}) for value in (True, False))
        return on != off
