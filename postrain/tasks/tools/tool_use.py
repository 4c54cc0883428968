"""One episode in which the model calls the functions of `env.tools`, until it answers without a call."""

from dataclasses import replace
from typing import Any

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.parsers import ParsedTurn, TurnParser
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.sequences import with_reply, with_turn
from postrain.tasks.tools.tool import CALLS, ERRORS, MALFORMED, TIMEOUTS, ToolReply
from postrain.tasks.tools.toolbox import Toolbox
from postrain.tasks.turns import TurnTaking


def _message(call: dict[str, Any], reply: ToolReply) -> dict[str, Any]:
    text = reply.text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": text}


class ToolUse(TurnTaking):
    """The tokens and messages of that episode. `orchestrator.episodes.with_tools` plays it."""

    def __init__(
        self, toolbox: Toolbox, parser: TurnParser, tokenizer: Tokenizer, config: Config, prompt: Prompt, seed: int
    ) -> None:
        assert not isinstance(prompt.content, str)
        super().__init__(config, tokenizer, prompt, seed)
        self._toolbox = toolbox
        self._parser = parser
        self._history = list(prompt.content)  # for the template, in which every reply has a call
        self._counts = dict.fromkeys((CALLS, MALFORMED, ERRORS, TIMEOUTS), 0)
        self._failure: str | None = None

    async def answer(self, turn: Completion) -> bool:
        """Appends the model's turn, and the replies to its calls. Returns whether the model has another turn."""
        parsed = self._parser.read(turn, self.context, self._toolbox.schemas, self._turns)
        self._completion = with_turn(self._completion, turn)
        self._messages.append(parsed.message)
        self._turns += 1
        if not parsed.calls and not parsed.has_unreadable_call:
            return False
        if self._turns >= self._config.env.max_turns:
            return self._truncate()
        calls, replies = await self._make_calls(parsed)
        where = f"env.tools for {self._prompt.where}"
        try:
            ids = self._tokenizer.encode_between_turns(
                self._history, turn, replies, where, self._prompt.template_args, self.room + 1, calls
            )
        except PostrainError as error:
            self._failure = str(error)
            return False
        if len(ids) > self.room:
            return self._truncate()
        self._completion = with_reply(self._completion, ids)
        self._messages += replies
        self._history += [parsed.message | {"tool_calls": calls}, *replies]
        return True

    async def _make_calls(self, parsed: ParsedTurn) -> tuple[list[dict[str, Any]], Messages]:
        """Returns the turn's calls, with a stand-in for any that are unreadable, and a tool's message for each."""
        calls = list(parsed.calls)
        replies = await self._toolbox.replies(calls)
        if parsed.has_unreadable_call:
            function = {"name": "unreadable", "arguments": {}}
            calls.append({"id": f"call_{self._turns - 1}_{len(calls)}", "type": "function", "function": function})
            replies.append(self._toolbox.unreadable())
        self._counts[CALLS] += len(replies)
        for fault in filter(None, (reply.fault for reply in replies)):
            self._counts[fault] += 1
        return calls, list(map(_message, calls, replies))

    def _truncate(self) -> bool:
        self._completion = replace(self._completion, finish_reason="length")
        return False

    def episode(self) -> Episode:
        return Episode(self._prompt, self._completion, self._messages, failure=self._failure, counts=self._counts)
