"""Finds in a row what SFT teaches: a conversation's assistant messages, or the completion of a prompt."""

from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from postrain.config import DataConfig
from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks.chat.demonstrations import split_reasoning
from postrain.tasks.chat.messages import Messages, call_arguments, checked_conversation, ends_with_assistant, from_json
from postrain.tasks.chat.template import Arguments
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data import columns
from postrain.tasks.sequences import TokenSequence

_PARTS_OF_A_DEMONSTRATION = ("instruction", "input", "context", "reasoning", "reasoning_content", "thinking")
_NOT_SAMPLED = -1  # in place of an adapter's version


@dataclass(frozen=True)
class Demonstration:
    """What follows a row's prompt, and the sequences that teach the row. Their masks mark the trained tokens."""

    messages: Messages
    sequences: list[TokenSequence]

    @property
    def longest(self) -> int:
        return max(len(prompt_ids) + len(completion.ids) for prompt_ids, completion in self.sequences)

    @property
    def answer(self) -> str:
        """The assistant's last words, after any reasoning."""
        return split_reasoning(self.messages[-1])[1]


@dataclass(frozen=True)
class SplitRow:
    """A row as a prompt, which an evaluation can sample from, and the rest. Neither has been tokenized."""

    column: str  # the prompt's
    prompt: Any
    rest: str | Messages
    teaches_prompt: bool  # whether the assistant's messages within the prompt are trained too
    notices: tuple[str, ...] = ()


def _assistant_indices(messages: Messages) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _up_to_last_turn(value: Any, where: str, what: str) -> tuple[Messages, tuple[str, ...]]:
    """Returns a column's messages up to the assistant's last, and a notice if there are more."""
    messages = checked_conversation(value, where, what)
    if not (turns := _assistant_indices(messages)):
        raise PostrainError(f"{where}: {what} has no message of the assistant, so there is nothing to train on.")
    notice = "The messages after the assistant's last are left out, as nothing is learned from them."
    return messages[: turns[-1] + 1], (notice,) * (turns[-1] + 1 < len(messages))


def _split_conversation(column: str, value: Any, where: str) -> SplitRow:
    """Ends the prompt before the assistant's first reply to the user's last message."""
    messages, notices = _up_to_last_turn(value, where, column)
    last_question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    if (start := next((i for i in _assistant_indices(messages) if i > last_question), None)) is None:
        raise PostrainError(f"{where}: {column} has no message for the assistant to reply to.")
    if messages[0]["role"] == "assistant":
        notices += ("The assistant's message that opens a conversation is context, and is not trained on.",)
    prompt = value[:start]  # as it is stored, since ShareGPT's form decides about the column `system`
    return SplitRow(column, prompt, messages[start:], teaches_prompt=True, notices=notices)


def _conversation_column(row: dict[str, Any], names: list[str], where: str, data: DataConfig) -> str | None:
    """Returns the column with the row's whole conversation. That wins over a short answer, but not a completion."""
    completion = columns.completion_column(names, data)
    has_completion = row.get(completion or "") is not None
    if data.completion_column or (has_completion and completion == columns.first_of(["completion"], names)):
        return None
    for wanted in [data.prompt_column] if data.prompt_column else [*columns.CONVERSATION_COLUMNS, "prompt"]:
        value = from_json(row.get(column := columns.first_of([wanted], names) or ""), where)
        if ends_with_assistant(value) or (isinstance(value, list) and completion is None):
            return column
        if has_completion and wanted in columns.CONVERSATION_COLUMNS and _has_a_turn(value):
            raise PostrainError(
                f"{where}: {column} has the assistant's messages, but does not end with one. To train on them, remove "
                f"what follows the last. To train on the column {completion}, set data.completion_column={completion}."
            )
    return None


def _has_a_turn(value: Any) -> bool:
    return isinstance(value, list) and any(ends_with_assistant([message]) for message in value)


def split_row(row: dict[str, Any], names: list[str], where: str, data: DataConfig) -> SplitRow:
    """Returns a row's prompt and what follows it."""
    if column := _conversation_column(row, names, where, data):
        return _split_conversation(column, from_json(row[column], where), where)
    if (completion_column := columns.completion_column(names, data)) is None:
        wanted = data.completion_column or " or ".join(columns.COMPLETION_COLUMNS)
        raise PostrainError(
            f"{where} has no conversation or column {wanted}, only {names}. Set data.completion_column."
        )
    prompt_column = columns.prompt_column(names, data) or ""
    prompt = from_json(row.get(prompt_column), where)
    if prompt is None:
        raise PostrainError(f"{where} has no {prompt_column}.")
    rest = from_json(row.get(completion_column), where)
    if isinstance(rest, list):
        messages, notices = _up_to_last_turn(rest, where, completion_column)
        return SplitRow(prompt_column, prompt, messages, teaches_prompt=False, notices=notices)
    if type(rest) not in (str, int, float) or not str(rest).strip() or rest != rest:  # pandas stores none as NaN
        raise PostrainError(f"{where}: {completion_column} must be text or a list of messages, not {rest!r:.60}.")
    if isinstance(rest, float) and rest.is_integer():  # in a column that also has fractions, 7 is stored as 7.0
        rest = int(rest)
    notices = _unseen_columns(row, names, (prompt_column, completion_column))
    return SplitRow(prompt_column, prompt, str(rest), teaches_prompt=False, notices=notices)


def _unseen_columns(row: dict[str, Any], names: list[str], used: tuple[str, str]) -> tuple[str, ...]:
    found = (columns.first_of([name], names) for name in _PARTS_OF_A_DEMONSTRATION)
    unseen = [name for name in found if name and name not in used and row.get(name)]
    return tuple(f"The model does not see the column {name}. Put it into {' or '.join(used)}." for name in unseen)


def has_argument_objects(*parts: str | Messages) -> bool:
    messages = (message for part in parts if not isinstance(part, str) for message in part)
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return any(isinstance(call.get("function", call).get("arguments"), dict) for call in calls)


def _with_argument_objects(message: dict[str, Any]) -> dict[str, Any]:
    """Decodes a call's arguments from OpenAI's JSON text, which some templates would quote once more."""

    def decoded(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": decoded(call["function"])}
        return call | {"arguments": call_arguments(call.get("arguments"))}

    return message | {"tool_calls": list(map(decoded, message["tool_calls"]))} if "tool_calls" in message else message


def with_named_ids(messages: Messages) -> Messages:
    """Gives the calls, and their replies, ids in Kimi's form `functions.NAME:NUMBER`."""
    numbers = count()
    ids: dict[Any, str] = {}

    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        ids[call.get("id")] = f"functions.{call.get('function', call).get('name')}:{next(numbers)}"
        return call | {"id": ids[call.get("id")]}

    def converted(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(renamed, message["tool_calls"]))}
        return message | {"tool_call_id": ids[old]} if (old := message.get("tool_call_id", "")) in ids else message

    return list(map(converted, messages))


def _sequence(stretches: list[list[int]]) -> TokenSequence:
    """Joins stretches of context and of trained tokens, which alternate."""
    prompt_ids, *rest = stretches
    mask = [number % 2 == 0 for number, ids in enumerate(rest) for _ in ids]
    return TokenSequence(prompt_ids, Completion(list(chain(*rest)), [], "stop", _NOT_SAMPLED, mask=mask))


def encode_text(prompt_ids: list[int], text: str, where: str, tokenizer: Tokenizer, limit: int) -> Demonstration:
    sequence = _sequence([prompt_ids, tokenizer.encode_completion(text, where, limit)])
    return Demonstration([{"role": "assistant", "content": text}], [sequence])


def encode_chat(
    prompt: Messages, split: SplitRow, arguments: Arguments, where: str, tokenizer: Tokenizer, limit: int
) -> Demonstration:
    """A message with OpenAI's `"weight": 0`, or with axolotl's `"train": false`, is context only."""
    rest = [{"role": "assistant", "content": split.rest}] if isinstance(split.rest, str) else split.rest
    messages = list(map(_with_argument_objects, prompt + rest))
    if tokenizer.template.names_calls_by_id:
        messages = with_named_ids(messages)
    weights = [message.get("weight", message.get("train", 1)) for message in messages]
    if odd := [weight for weight in weights if weight not in (0, 1)]:
        raise PostrainError(f"{where}: a message's weight must be 0 or 1, not {odd[0]!r:.40}.")
    first = 1 if split.teaches_prompt else len(prompt)
    if not (trained := [index for index in _assistant_indices(messages) if index >= first and weights[index]]):
        raise PostrainError(f"{where}: every message of the assistant has the weight 0.")
    sequences = tokenizer.encode_demonstration(messages, trained, where, arguments, limit)
    return Demonstration(rest, list(map(_sequence, sequences)))
