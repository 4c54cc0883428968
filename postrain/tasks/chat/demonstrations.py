"""Finds the text that the model would write for an assistant's message, with any chat template.

It needs no generation markers. A turn follows exactly the prompt that the model gets for it when it is sampled, and
ends with a token that stops the sampling.
"""

import re
from collections.abc import Sequence
from typing import Any

from postrain.errors import PostrainError
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.template import Arguments, ChatTemplate, marker, reasoning_of, without_reasoning

_OPEN = "<think>"
_CLOSE = "</think>"
_TURN = marker(10**9 - 2)  # no token has these ids
_NEXT = marker(10**9 - 3)


def split_reasoning(message: dict[str, Any]) -> tuple[str, str]:
    """Returns a message's reasoning, from a field or from the start of its content, and the rest of its content."""
    before, found, after = message["content"].partition(_CLOSE)
    if (own := reasoning_of(message)) or not found:
        return own, message["content"]
    return before.strip().removeprefix(_OPEN).strip(), after.lstrip()


class TurnWriter:
    """Renders turns. `stops` are the texts of the tokens that end one, and the first is the tokenizer's EOS."""

    def __init__(self, template: ChatTemplate, stops: Sequence[str]) -> None:
        self._template = template
        self._eos = stops[0]
        stop = "|".join(map(re.escape, stops))
        self._stop = re.compile(stop)
        self._closing = re.compile(rf"({stop})(\s|{stop})*\Z")

    def with_reasoning_apart(self, message: dict[str, Any]) -> dict[str, Any]:
        """Moves reasoning from the start of an assistant's content into its field, if the template has that."""
        reasoning, content = split_reasoning(message)
        if message["role"] != "assistant" or content == message["content"] or not self._template.shows_reasoning:
            return message
        return message | {"reasoning_content": reasoning, "content": content}

    def context_and_turn(self, messages: Messages, index: int, arguments: Arguments, where: str) -> tuple[str, str]:
        """Returns the prompt for the message at `index`, and that message's text with its end mark."""
        message = messages[index]
        context = self._template.render(messages[:index], arguments)
        whole = self._template.render(messages[: index + 1], arguments, generation_prompt=False)
        turn = whole[len(context) :]
        if not (whole.startswith(context) and all(part.strip() in turn for part in split_reasoning(message))):
            turn = self._pieced_together(context, messages, index, arguments, where)
        if closing := self._closing.search(turn):
            return context, turn[: closing.end(1)]
        return context, turn + self._end_mark(messages, index, arguments)

    def _pieced_together(self, context: str, messages: Messages, index: int, arguments: Arguments, where: str) -> str:
        """Returns a turn for a template that opens a past turn otherwise than a new one, or drops its reasoning."""
        reasoning, content = split_reasoning(messages[index])
        marked = without_reasoning(messages[index]) | {"content": _TURN + content}
        rendered = self._template.render([*messages[:index], marked], arguments, generation_prompt=False)
        _, found, rest = rendered.rpartition(_TURN)
        if not found:
            raise PostrainError(f"{where}: the model's chat template leaves out the content of message {index + 1}.")
        if context.rstrip().endswith(_OPEN):
            return reasoning + _CLOSE + rest
        if reasoning.strip():
            switches = sorted(self._template.variables & {"enable_thinking", "thinking"})
            advice = f"Set +data.template_args.{switches[0]}=true" if switches else "Make it plain text in the content"
            raise PostrainError(
                f"{where}: the model's chat template has no place for the reasoning of message {index + 1}. "
                f"{advice}, or remove it."
            )
        return rest

    def _end_mark(self, messages: Messages, index: int, arguments: Arguments) -> str:
        """Returns the stop token that begins the next message, as in GLM's template, or else EOS."""
        follower = next(iter(messages[index + 1 :]), {})
        is_call = "tool_calls" in messages[index] or follower.get("role") == "tool"
        probe = [*messages[:index], {"role": "assistant", "content": _TURN}]
        probe.append({"role": "tool" if is_call else "user", "content": _NEXT})
        between = (self._template.try_render(probe, arguments) or "").partition(_TURN)[2].partition(_NEXT)[0]
        return found[0] if (found := self._stop.search(between)) else self._eos
