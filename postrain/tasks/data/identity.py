"""Recognizes a prompt by its content, whichever file, format or tokenizer it came through."""

import base64
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from postrain.config import Config
from postrain.tasks.chat.messages import decode_if_json
from postrain.tasks.data.rows import Prompt
from postrain.tasks.data.sources import GENERATOR

_DIGEST_BYTES = 8
_WORD_OR_SIGN = re.compile(r"\w+|\S")
_INSTRUCTION_ROLES = ("system", "developer")
# Not task_id, seed or the like, by which an environment may well choose its task.
_ROW_NUMBER = re.compile(
    r"(_|(row|sample|example|unique)_?)?(id|idx|index)|row(_number)?|u?uid|__index_level_\d+__|unnamed: \d+", re.I
)


class Identity(NamedTuple):
    """Two digests that recognize a prompt. Checkpoints hold them, so the way in which they are computed must stay."""

    question: bytes  # of the prompt's text, without system messages
    task: bytes  # of that, system messages, tools, and the columns that an environment gets


def _text(value: Any) -> str:
    """Returns a value as text, which is the same for the number 3 and for a CSV's cell 3."""
    return value if isinstance(value, str) else json.dumps(_without_nulls(value), sort_keys=True, default=str)


def _without_nulls(value: Any) -> Any:
    """Removes the keys without a value, since Parquet gives each row the keys of all others."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _words(text: str) -> str:
    """Makes "What is 1+2?" the same as "what is 1 + 2 ?", but keeps "1 23" apart from "12 3"."""
    return " ".join(_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text.casefold())))


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=_DIGEST_BYTES).digest()


def _task_columns(columns: dict[str, Any]) -> dict[str, str]:
    """Returns the columns as text, without those that only number the rows. verl has its number in `extra_info`."""
    if isinstance(extra := decode_if_json(columns.get("extra_info")), dict):
        columns = columns | {"extra_info": _task_columns(extra)}
    return {
        name: _text(value) for name, value in columns.items() if value is not None and not _ROW_NUMBER.fullmatch(name)
    }


def identify(prompt: Prompt, config: Config) -> Identity:
    """Returns a prompt's digests, which ignore case, spacing and columns that only number the rows."""
    messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
    turns = []
    instructions = []
    for message in messages:
        said = " ".join(_text(message[key]) for key in ("content", "tool_calls") if message.get(key))
        if message["role"] not in _INSTRUCTION_ROLES:
            turns.append(said)
        elif said != config.data.system_prompt:
            instructions.append(said)
    # A generator's other columns follow from its question, but for the item's number.
    has_own_columns = config.env.reads_rows and not prompt.source.startswith(GENERATOR)
    columns = _task_columns(prompt.columns) if has_own_columns else {}
    question = _words(" ".join(turns))
    details = _text([_words(" ".join(instructions)), prompt.template_args, columns])
    return Identity(_digest(question), _digest(f"{question}\n{details}"))


def packed(digests: Iterable[bytes]) -> str:
    """Joins digests into one base64 text for a checkpoint's manifest. `unpacked` reverses it."""
    return base64.b64encode(b"".join(sorted(digests))).decode()


def unpacked(text: str) -> set[bytes]:
    joined = base64.b64decode(text)
    return {joined[start : start + _DIGEST_BYTES] for start in range(0, len(joined), _DIGEST_BYTES)}
