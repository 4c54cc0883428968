"""Between a model's text and its token ids."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, zip_longest
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, first_line
from postrain.samples import Completion
from postrain.tasks.chat.demonstrations import TurnWriter
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.switches import Switches
from postrain.tasks.chat.template import (
    MARKER_PATTERN,
    Arguments,
    ChatTemplate,
    common_length,
    marker,
    without_reasoning,
)
from postrain.tasks.chat.template_columns import SPECIAL_COLUMNS, ordinary_advice
from postrain.tasks.chat.tokenizer_files import load_tokenizer, stop_ids

__all__ = ["Messages", "Tokenizer"]

_REASONING_MARKS = ("<think>", "</think>")
_TAIL_TOKENS = 16  # enough for a mark that is spelled out byte by byte, and the spaces after it
_CUT_TOKENS = 1024  # far more than cutting a text can add to the tokens before the cut
_CHARACTERS_PER_TOKEN = 8  # a first guess
_TURN = marker(10**9 - 1)  # no token has this id


@contextmanager
def _refusals(where: str, what: str) -> Iterator[None]:
    try:
        yield
    except PostrainError:
        raise
    except Exception as error:  # a chat template can raise anything
        raise PostrainError(f"{where}: the model's tokenizer refuses {what}: {first_line(error)}") from None


class Tokenizer:
    """A model's tokenizer and chat template, which refuses a prompt of which the template would drop a part.

    Any thread may use it. `stop_ids` are the tokens that end a turn, and `template_args` is `data.template_args`.

        tokenizer = Tokenizer(model_folder, template_args={})
        ids = tokenizer.encode([{"role": "user", "content": "What is 1 + 2?"}])
    """

    def __init__(self, folder: Path, template_args: Mapping[str, Any]) -> None:
        self._tokenizer = load_tokenizer(folder)
        self.stop_ids = stop_ids(folder, self._tokenizer)
        self._lock = threading.Lock()

        added = self._tokenizer.added_tokens_decoder.items()
        self._special = {token: entry.content for token, entry in added if entry.special}
        self._special_ids = {name: token for token, name in self._special.items()}
        longest_first = sorted(self._special_ids, key=len, reverse=True)
        self._special_name = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._hidden = {token for token, name in self._special.items() if name not in _REASONING_MARKS}

        self.has_template = bool(self._tokenizer.chat_template)
        self.template = ChatTemplate(self._tokenizer)
        self._switches = Switches(self.template)
        self._template_args = {
            name: value
            for name, value in template_args.items()
            if value is not None or name not in SPECIAL_COLUMNS or name in self.template.variables
        }
        if self._template_args.get("add_generation_prompt") is True:  # as it always is
            del self._template_args["add_generation_prompt"]
        for name in self._template_args:
            self._switches.require_known(name, "data.template_args")

    def offer_tools(self, schemas: list[dict[str, Any]]) -> None:
        """Shows the functions of `env.tools` in every conversation from now on, if the template has a place."""
        if self._template_args.get("tools"):
            raise PostrainError("data.template_args.tools and env.tools would replace each other. Remove one.")
        if "tools" in self.template.variables:
            self._template_args["tools"] = schemas

    def _tokenize(self, text: str, **settings: bool) -> Any:
        with self._lock:  # the tokenizer keeps a call's settings as its own state
            return self._tokenizer(text, verbose=False, **{"add_special_tokens": False} | settings)

    def _ids(self, text: str, limit: int | None = None, **settings: bool) -> list[int]:
        """Of a text far above `limit`, returns only the ids of a beginning that is above it too."""
        return self._tokenize(self._beginning(text, limit), **settings)["input_ids"]

    def _beginning(self, text: str, limit: int | None) -> str:
        """Tokenizing takes 200 bytes for each character, and a token may stand for one character or for hundreds."""
        if limit is not None:
            length = (limit + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
            while length < len(text):
                if len(self._tokenize(text[:length])["input_ids"]) > limit + _CUT_TOKENS:
                    return text[:length]
                length *= 2
        return text

    def encode(
        self,
        prompt: str | Messages,
        where: str = "A prompt",
        row_args: Arguments | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """Returns a prompt's ids, and refuses one of which the chat template would leave something out.

        `row_args` are the row's own arguments for the template. A prompt far above `limit` is not tokenized to its
        end, but still gets more than `limit` ids.
        """
        with _refusals(where, "this prompt"):
            if isinstance(prompt, str):
                return self._ids(prompt, limit, add_special_tokens=True)
            arguments = {**self._template_args, **(row_args or {})}
            origins = {name: where if name in (row_args or {}) else "data.template_args" for name in arguments}
            for name in arguments.keys() - {"tools", "documents"}:
                self._switches.require_known(name, origins[name])
            text = self.template.render(prompt, arguments)
            self.template.require_whole(prompt, arguments, where, "the prompt")
            for name, origin in origins.items():
                if name not in ("tools", "documents"):
                    self._switches.require_effect(name, prompt, arguments, origin)
                elif arguments[name] and text == self.template.try_render(prompt, {**arguments, name: None}):
                    advice = f" {ordinary_advice(name)}" if origin == where else ""
                    raise PostrainError(
                        f"{origin} has {name}, which the model's chat template leaves out of this prompt. "
                        f"Describe them in a message instead.{advice}"
                    )
            return self._ids(text, limit)

    def encode_demonstration(
        self, messages: Messages, trained: Sequence[int], where: str, row_args: Arguments, limit: int
    ) -> list[list[list[int]]]:
        """Returns the sequences that teach the assistant's messages at the indices `trained`.

        A sequence is stretches of ids, of context and of the assistant by turns. A new one begins where the template
        changes what came before, as by clearing reasoning. They end with the first that is longer than `limit`.
        """
        arguments = {**self._template_args, **row_args}
        writer = TurnWriter(self.template, [self._text([token]) for token in self._ends(where)])
        escaped = [self._escaped(message) if message["role"] == "tool" else message for message in messages]
        escaped = list(map(writer.with_reasoning_apart, escaped))
        sequences: list[list[list[int]]] = []
        text = ""  # of the last sequence
        with _refusals(where, "this conversation"):
            shown = list(map(without_reasoning, messages[: trained[-1] + 1]))
            self.template.require_whole(shown, arguments, where, "the conversation")
            for index in trained:
                context, turn = writer.context_and_turn(escaped, index, arguments, where)
                if not (text and context.startswith(text)):
                    sequences.append([])
                    text = ""
                sequences[-1] += [self._unescaped_ids(context[len(text) :], limit), self._ids(turn, limit)]
                text = context + turn
                if sum(map(len, sequences[-1])) > limit:
                    break
        return sequences

    def encode_completion(self, text: str, where: str, limit: int) -> list[int]:
        """Returns the ids of what follows a prompt outside a chat, with one end-of-sequence token."""
        ids = self._ids(text, limit)
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self._ends(where)[0]]

    def _ends(self, where: str) -> list[int]:
        """Returns the stop tokens, with the tokenizer's own EOS first."""
        if not self.stop_ids:
            raise PostrainError(f"{where}: the model has no end-of-sequence token. Set eos_token_id in its config.")
        return sorted(self.stop_ids, key=lambda token: token != self._tokenizer.eos_token_id)

    def vocabulary_texts(self, tokens_per_text: int) -> Iterator[tuple[list[int], str]]:
        """Yields all ids in stretches, each with its text."""
        for ids in batched(sorted(self._tokenizer.get_vocab().values()), tokens_per_text):
            yield list(ids), self._text(list(ids))

    def render_chat(self, messages: Messages, own_args: Arguments, where: str) -> str:
        """Returns an agent's conversation as text. `own_args` are its arguments for the template."""
        for name in own_args:
            self._switches.require_known(name, where)
        with _refusals(where, "these messages"):
            return self.template.render(messages, {**self._template_args, **own_args})

    def encode_chat(self, messages: Messages, own_args: Arguments, where: str, limit: int) -> list[int]:
        """Returns the ids of an agent's conversation, of which the template may leave out nothing but reasoning.

        A special token's name stays text, except in the model's own turns.
        """
        arguments = {**self._template_args, **own_args}
        escaped = [message if message["role"] == "assistant" else self._escaped(message) for message in messages]
        with _refusals(where, "these messages"):
            self.template.require_whole(list(map(without_reasoning, messages)), arguments, where, "the conversation")
            return self._unescaped_ids(self.template.render(escaped, arguments), limit)

    def encode_text_reply(self, reply: str, limit: int) -> list[int]:
        """Returns the ids of a reply outside a chat. A special token's name stays text."""
        return self._ids(reply, limit, split_special_tokens=True)

    def encode_between_turns(
        self,
        before: Messages,
        turn: Completion,
        reply: Messages,
        where: str,
        row_args: Arguments,
        limit: int,
        calls: Sequence[dict[str, Any]] = (),
    ) -> list[int]:
        """Returns the ids that the chat template puts between the text of `turn` and that of the model's next turn.

        They begin with the template's end of a turn, which need not be the stop token that was sampled. `before` is
        the conversation up to `turn`, and `calls` are its tool calls. A special token's name in the reply stays text.
        """
        arguments = {**self._template_args, **row_args}
        stand_in = {"role": "assistant", "content": _TURN}
        history = [*before, stand_in | {"tool_calls": self._escaped(list(calls))} if calls else stand_in]
        with _refusals(where, "the reply"):
            _, found, between = self.template.render(history + self._escaped(reply), arguments).rpartition(_TURN)
            if not found:
                raise PostrainError(f"{where}: the model's chat template leaves out the model's earlier turns.")
            self.template.require_whole(history + reply, arguments, where, "the reply", start=len(history))
            stops = [place for token in self.stop_ids if (place := between.find(self._text([token]))) >= 0]
            if calls:  # the template's spelling of them gives way to the model's
                alone = self.template.render(history, arguments, generation_prompt=False).rpartition(_TURN)[2]
                between = between[min([common_length(alone, between), *stops]) :]
            elif self.decode(turn, marks=True).endswith(closing := between[: min(stops, default=0)]):
                # A template may close a message before its stop token. The model has then written that itself.
                between = between.removeprefix(closing)
            return self._unescaped_ids(between, limit)

    def _escaped(self, value: Any) -> Any:
        """Replaces the name of each special token by a marker of its id."""
        if isinstance(value, str):
            return self._special_name.sub(lambda name: marker(self._special_ids[name[0]]), value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _unescaped_ids(self, text: str, limit: int) -> list[int]:
        """Tokenizes all that lies between two special tokens together, since tokens merge across a reply's ends."""
        if not re.search(MARKER_PATTERN, text):
            return self._ids(text, limit)
        ids: list[int] = []
        for stretch, name in zip_longest(self._special_name.split(text), self._special_name.findall(text)):
            plain = re.sub(MARKER_PATTERN, lambda mark: self._special[int(mark[1])], stretch)
            ids += self._ids(plain, limit, split_special_tokens=True)
            ids += [self._special_ids[name]] if name else []
        return ids

    def decode(self, completion: Completion, marks: bool = False) -> str:
        """Returns the text without its stop token. Without `marks`, the only special tokens left are reasoning's."""
        ids = completion.ids[:-1] if completion.finish_reason == "stop" else completion.ids
        return self._text(ids if marks else [token for token in ids if token not in self._hidden])

    def is_special(self, name: str) -> bool:
        return name in self._special_ids

    def pieces(self, ids: list[int]) -> list[str]:
        """Returns each token's own text."""
        return [self._text([token]) for token in ids]

    def hidden_marks(self, completion: Completion) -> list[str]:
        """Returns the names of the special tokens that `decode` leaves out from within the text."""
        return [self._special[token] for token in completion.ids[:-1] if token in self._hidden]

    def opens_reasoning(self, context: list[int]) -> bool:
        """Whether the model's next token is inside a reasoning block that the context has just opened."""
        return self._text(context[-_TAIL_TOKENS:]).rstrip().endswith(_REASONING_MARKS[0])

    def _text(self, ids: list[int]) -> str:
        with self._lock:
            return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
