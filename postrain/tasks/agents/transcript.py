"""Turns an agent's calls, each of which brings a whole conversation as text, into sequences of sampled tokens.

A call continues an earlier turn if it brings that turn back as it was, and the chat template still shows it whole. Its
context is then that turn's own tokens, and the template's tokens for what follows. Any other call is rendered anew.
A turn is trained in one sequence only, and is context in all others:

    calls                           sequences, with the trained turns in capitals
    p > A;  p a q > B               p A q B
    p > A;  p a q > B;  p a r > C   p A q B,  p a r C       a branch
    p > A;  s > B                   p A,  s B               a rewrite
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from postrain.samples import Completion
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.template import Arguments, common_length
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.sequences import NO_TURNS, TokenSequence, with_reply, with_turn

_WHERE = "The request"
_GRANITE_CALLS = "<|tool_call|>"


@dataclass(eq=False)
class _Turn:
    """One answer of the model's, and where its tokens are."""

    prompt: str  # the call's conversation, as the template rendered it
    index: int  # that its message has in a conversation that goes on from it
    message: dict[str, Any]
    sampled: Completion
    sequence: int
    end: int  # of its tokens in that sequence's completion
    is_whole: bool  # whether the message has all that was sampled
    is_continued: bool = False


@dataclass(frozen=True)
class Context:
    """What a call is sampled after. If it continues a turn, `between` are the ids from that one's stop token on."""

    ids: list[int]
    messages: Messages
    text: str
    parent: _Turn | None = None
    between: list[int] | None = None


def _essence(message: dict[str, Any]) -> tuple[Any, ...]:
    """Returns what must be the same in a message that is sent back. Libraries may trim it, and rename its calls."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), str(message.get("reasoning_content", "")).strip(), calls


class Transcript:
    """All of one episode's calls. `sequences` are for the trainer, and `messages` for the reward functions."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._turns: list[_Turn] = []
        self.sequences: list[TokenSequence] = []
        self.first_prompt: Messages | None = None
        self.messages = Messages()  # each answer, after the messages that were new in its call

    def context_of(self, messages: Messages, arguments: Arguments) -> Context:
        """Returns the tokens for a call. Raises a `PostrainError` if the template would leave out a message."""
        shown = list(map(self._as_shown, messages))
        text = self._tokenizer.render_chat(shown, arguments, _WHERE)
        parent = self._latest_turn_in(messages, text)
        if parent is None or not self._goes_on_from(parent, text):
            return Context(self._tokenizer.encode_chat(shown, arguments, _WHERE, self._limit), messages, text)
        before, (own, *reply) = shown[: parent.index], shown[parent.index :]
        between = self._tokenizer.encode_between_turns(
            before, parent.sampled, reply, _WHERE, arguments, self._limit, own.get("tool_calls", ())
        )
        prompt_ids, completion = self.sequences[parent.sequence]
        kept = parent.end - (parent.sampled.finish_reason == "stop")
        return Context(prompt_ids + completion.ids[:kept] + between, messages, text, parent, between)

    def _as_shown(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message in a form that the template shows, as a server for this model would need it."""
        template = self._tokenizer.template
        if message["role"] == "developer" and "developer" not in template.constants:
            message = message | {"role": "system"}
        if message["role"] != "tool" and not template.shows_names:
            message = {key: value for key, value in message.items() if key != "name"}
        if "tool_calls" in message and not template.shows_calls:  # Granite's expects a call in the content
            for turn in self._turns:
                if _essence(turn.message) == _essence(message):
                    return {"role": "assistant", "content": self._tokenizer.decode(turn.sampled, marks=True)}
            if self._tokenizer.is_special(_GRANITE_CALLS):  # of a call that the agent has made up
                calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
                return {"role": "assistant", "content": message["content"] + _GRANITE_CALLS + calls}
        return message

    def _latest_turn_in(self, messages: Messages, text: str) -> _Turn | None:
        """Finds the last turn that a call brings back after the very conversation in which it was sampled."""
        found = [
            turn
            for turn in self._turns
            if turn.index < len(messages)
            and _essence(messages[turn.index]) == _essence(turn.message)
            and text.startswith(turn.prompt)
        ]
        return max(found, key=lambda turn: (turn.index, not turn.is_continued), default=None)

    def _goes_on_from(self, turn: _Turn, text: str) -> bool:
        """Whether the rendered conversation still has all of the turn. The template may drop its reasoning."""
        rest = text[len(turn.prompt) :]
        reasoning = turn.message.get("reasoning_content", "").strip()
        if "</think>" in self._tokenizer.decode(turn.sampled):
            return turn.is_whole and reasoning in rest and "</think>" in rest
        return turn.is_whole and not reasoning  # the template closes a block that the model has left open

    def record(self, context: Context, sampled: Completion, message: dict[str, Any], is_whole: bool) -> None:
        """Adds a turn that the agent is given as `message`."""
        parent = context.parent
        if parent and context.between and not parent.is_continued:
            parent.is_continued = True
            number = parent.sequence
            prompt_ids, before = self.sequences[number]
            self.sequences[number] = TokenSequence(prompt_ids, with_turn(with_reply(before, context.between), sampled))
        else:
            number = len(self.sequences)
            self.sequences.append(TokenSequence(context.ids, with_turn(NO_TURNS, sampled)))
        end = len(self.sequences[number].completion.ids)
        without_routes = replace(sampled, routes=None)
        self._turns.append(_Turn(context.text, len(context.messages), message, without_routes, number, end, is_whole))
        self.first_prompt = self.first_prompt or context.messages
        self.messages += [*self._new_in(context.messages), message]

    def _new_in(self, messages: Messages) -> Messages:
        """Returns a call's messages after the assistant's last, but for those that the first call began with too."""
        shared = common_length(messages, self.first_prompt or [])
        answered = max((i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        return messages[max(shared, answered) :]
