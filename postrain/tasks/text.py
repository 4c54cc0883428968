"""Between a model's text and its token ids."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, first_line
from postrain.files import read_json
from postrain.samples import Completion

Messages = list[dict[str, Any]]
_GAP = "POSTRAIN_GAP_7d1c"  # stands in for a message's content, to find what a chat template puts around it
_REASONING_MARKS = ("<think>", "</think>")
_TAIL_TOKENS = 16  # enough for a mark that is spelled out byte by byte, and the spaces after it


class Tokenizer:
    def __init__(self, folder: Path, template_args: Mapping[str, Any]) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise PostrainError(f"{folder} has no tokenizer. Copy the base model's tokenizer files there.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise PostrainError(f"The tokenizer in {folder} does not load: {first_line(error)}") from None
        # Each of these files may know an end-of-sequence id that the others lack.
        declared = [read_json(path) for name in ("", "generation_") if (path := folder / f"{name}config.json").exists()]
        found = [self._tokenizer.eos_token_id, *(config.get("eos_token_id") for config in declared)]
        ids = {token for entry in found for token in (entry if isinstance(entry, list) else [entry])}
        self.stop_ids = tuple(sorted(token for token in ids if token is not None))
        template, self._template_args = self._tokenizer.chat_template, template_args
        self.has_template, self._lock = bool(template), threading.Lock()
        added = self._tokenizer.added_tokens_decoder.items()
        self._hidden = {token for token, entry in added if entry.special and entry.content not in _REASONING_MARKS}
        if unused := [name for name in template_args if name not in str(template)]:
            raise PostrainError(f"data.template_args has {unused[0]}, which the model's chat template does not use.")

    def _render(self, messages: Messages) -> str:
        settings = {**self._template_args, "add_generation_prompt": True, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **settings)

    def _ids(self, text: str, **settings: bool) -> list[int]:
        with self._lock:  # the tokenizer keeps a call's settings as its own state
            return self._tokenizer(text, verbose=False, **{"add_special_tokens": False} | settings)["input_ids"]

    def encode(self, prompt: str | Messages, where: str = "A prompt") -> list[int]:
        try:
            return (
                self._ids(prompt, add_special_tokens=True)
                if isinstance(prompt, str)
                else self._ids(self._render(prompt))
            )
        except Exception as error:  # a chat template can raise anything
            raise PostrainError(f"{where}: the model's tokenizer refuses this prompt: {first_line(error)}") from None

    def encode_reply(self, reply: str | Messages, last_id: int) -> list[int]:
        """What follows a turn that ended with `last_id`. A special token's name in a reply stays text."""
        if isinstance(reply, str):
            return self._ids(reply, split_special_tokens=True)
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _GAP}]
        _, *frames = self._render(before + [message | {"content": _GAP} for message in reply]).split(_GAP)
        if len(frames) != len(reply) + 1:
            raise PostrainError(f"The model's chat template leaves out a message with the role {reply[0]['role']}.")
        ids = self._ids(frames[0])
        for message, frame in zip(reply, frames[1:], strict=True):
            ids += self._ids(message["content"], split_special_tokens=True) + self._ids(frame)
        return ids[1:] if ids[:1] == [last_id] else ids

    def decode(self, completion: Completion) -> str:
        ids = completion.ids[:-1] if completion.finish_reason == "stop" else completion.ids
        return self._text([token for token in ids if token not in self._hidden])

    def opens_reasoning(self, context: list[int]) -> bool:
        """Whether the model's next token is inside a reasoning block that the context has just opened."""
        return self._text(context[-_TAIL_TOKENS:]).rstrip().endswith(_REASONING_MARKS[0])

    def _text(self, ids: list[int]) -> str:
        with self._lock:
            return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
