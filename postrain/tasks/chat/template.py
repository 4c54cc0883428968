"""Renders a model's chat template, and finds out by rendering whether it leaves out any of its input."""

import json
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from postrain.errors import PostrainError, first_line
from postrain.tasks.chat.messages import Messages, decode_if_json

Arguments = Mapping[str, Any]

# The fields that chat formats address to the model. Any other is a note for rewards and environments, like a column.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_FIELDS = ("content", "name", "tool_calls", "function_call", "tools", "functions", "refusal", *_REASONING_FIELDS)
_MEDIA_FIELDS = ("image", "images", "audio", "video", "videos")
_STEM = str(10**29 + secrets.randbelow(10**29))
_MAX_REMEMBERED = 4096


def marker(number: int) -> str:
    """Returns a stand-in that no user's text contains. It is all digits, which no filter of a template changes."""
    return f"{_STEM}{number:09d}"


MARKER_PATTERN = rf"{_STEM}(\d{{9}})"


def _addressed_fields(message: dict[str, Any]) -> tuple[str, ...]:
    """Returns the fields of a message that are meant for the model.

    A tool's reply may carry the name of the call that it answers, which few templates need.
    """
    fields = [name for name in _FIELDS + _MEDIA_FIELDS if message.get(name)]
    return tuple(name for name in fields if (message["role"], name) != ("tool", "name"))


def _marked(value: Any, mark: str) -> Any:
    """Returns a value of the same form, with the mark as its text, or as the name of each function in it."""
    if isinstance(value, list):
        return [_marked(value[0], mark), *value[1:]]
    if isinstance(value, dict):
        if isinstance(value.get("function"), dict):
            # Kimi's template shows a call's id alone, which has the function's name in it.
            named = {"id": mark} if str(value["function"].get("name")) in str(value.get("id")) else {}
            return value | named | {"function": _marked(value["function"], mark)}
        return value | {"name": mark}
    return mark


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Returns how many characters, or messages, both begin with."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def reasoning_of(message: dict[str, Any]) -> str:
    return str(next(filter(None, map(message.get, _REASONING_FIELDS)), ""))


def without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in _REASONING_FIELDS}


def _with_other_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with the arguments of its tool calls as objects if they were JSON text, and the reverse."""

    def swapped(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": swapped(call["function"])}
        given = call.get("arguments", {})
        return call | {
            "arguments": decode_if_json(given) if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        }

    return message | {"tool_calls": list(map(swapped, message["tool_calls"]))} if "tool_calls" in message else message


class ChatTemplate:
    """The Jinja chat template of a Hugging Face tokenizer, with what it reads and what it leaves out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._whole_forms: set[Any] = set()  # of conversations that it is known to render whole

    def _syntax_trees(self) -> list[Any]:
        """Parses each of the tokenizer's templates anew, since Jinja's analysis of a tree changes it."""
        from jinja2 import TemplateError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        source = self._tokenizer.chat_template or {}
        texts = source.values() if isinstance(source, dict) else [source]
        try:
            return [_compile_jinja_template(text).environment.parse(text) for text in texts]
        except TemplateError as error:
            raise PostrainError(f"The model's chat template is not valid Jinja: {first_line(error)}") from None

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template may read from its caller."""
        from jinja2.meta import find_undeclared_variables

        return {name for tree in self._syntax_trees() for name in find_undeclared_variables(tree)}

    @cached_property
    def constants(self) -> set[str]:
        """The strings in the template's expressions, among which are the values that it compares a switch with."""
        from jinja2.nodes import Const

        values = (node.value for tree in self._syntax_trees() for node in tree.find_all(Const))
        return {value for value in values if isinstance(value, str)}

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template writes out an assistant's `tool_calls`."""
        return self._shows_mark_in_call("call00001", marker(0))

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Whether it writes out a call's id in place of its function's name, as Kimi's does."""
        return not self.shows_calls and self._shows_mark_in_call(marker(0), "f")

    def _shows_mark_in_call(self, call_id: str, name: str) -> bool:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return marker(0) in (self.try_render([{"role": "user", "content": "?"}, turn], {}, False) or "")

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template writes out the `reasoning_content` of the last turn, be that an answer or a call."""
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        turn = {"role": "assistant", "content": "!", "reasoning_content": marker(0)}
        texts = (
            self.try_render([{"role": "user", "content": "?"}, each], {}, False)
            for each in (turn, turn | {"tool_calls": [call]})
        )
        return any(marker(0) in (text or "") for text in texts)

    @cached_property
    def shows_names(self) -> bool:
        """Whether the template writes out the `name` of a message's author."""
        return marker(0) in (self.try_render([{"role": "user", "content": "?", "name": marker(0)}], {}) or "")

    def render(self, messages: Messages, arguments: Arguments, generation_prompt: bool = True) -> str:
        """Returns the conversation as text. A template can raise anything."""
        settings = {**arguments, "add_generation_prompt": generation_prompt, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **settings)
        except Exception:
            # GLM's template reads a call's arguments only as an object, and DeepSeek's only as JSON text.
            if not any("tool_calls" in message for message in messages):
                raise
        return self._tokenizer.apply_chat_template(list(map(_with_other_arguments, messages)), **settings)

    def try_render(self, messages: Messages, arguments: Arguments, generation_prompt: bool = True) -> str | None:
        """Returns the conversation as text, or None if the template refuses it."""
        try:
            return self.render(messages, arguments, generation_prompt)
        except Exception:
            return None

    def require_whole(self, messages: Messages, arguments: Arguments, where: str, what: str, start: int = 0) -> None:
        """Refuses a conversation if the template leaves out a message from `start` on, or its role or a field.

        Rows of one form, which is their roles, fields and switches, are checked once.
        """
        switches = {name: value if isinstance(value, bool | None) else bool(value) for name, value in arguments.items()}
        form = (start, *((message["role"], _addressed_fields(message)) for message in messages), *switches.items())
        if form in self._whole_forms:
            return
        if loss := self._first_loss(messages, arguments, start):
            index, field = loss
            role = messages[index]["role"]
            lost = f"message {index - start + 1} of {what}, whose role is {role}"
            lost = lost if field == "content" else f"the {field} of {lost}"
            moved = ", or moves it before the model's turn" if start else ""
            advice = "Give it another role" if field in ("content", "role") else "Move that into its content"
            if (index, field, role) == (0, "content", "system"):
                advice = "Put its text into the user's message, and leave data.system_prompt null"
            raise PostrainError(f"{where}: the model's chat template leaves out {lost}{moved}. {advice}.")
        if len(self._whole_forms) < _MAX_REMEMBERED:
            self._whole_forms.add(form)

    def _first_loss(self, messages: Messages, arguments: Arguments, start: int) -> tuple[int, str] | None:
        places = [(i, field) for i in range(start, len(messages)) for field in _addressed_fields(messages[i])]
        marked = [dict(message) for message in messages]
        marks: dict[tuple[int, str], str] = {}
        for number, (index, field) in enumerate(places):
            # Transformers takes the names of reasoning for one field.
            first = next((name for name in _REASONING_FIELDS if (index, name) in marks), None)
            marks[index, field] = marks[index, first] if first and field in _REASONING_FIELDS else marker(number)
            marked[index][field] = _marked(messages[index][field], marks[index, field])
        text = self.render(marked, arguments)
        # What has been sampled cannot change, so a reply that the template moves before it is lost too.
        rest = text.rpartition(messages[start - 1]["content"])[2] if start else text
        for (index, field), mark in marks.items():
            if mark in rest:
                continue
            # Most templates clear the reasoning of earlier turns on purpose. They show it while its turn is the last.
            if field in _REASONING_FIELDS and mark in (self.try_render(marked[: index + 1], arguments, False) or ""):
                continue
            return index, field
        for index in range(start, len(messages)):
            if marked[index]["role"] == "developer":
                renamed = [*marked[:index], marked[index] | {"role": marker(0)}, *marked[index + 1 :]]
                if self.try_render(renamed, arguments) == text:
                    return index, "role"
        return None
