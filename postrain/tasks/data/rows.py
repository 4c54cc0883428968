"""Makes a tokenized prompt of one row."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from postrain.config import Config, DataConfig
from postrain.errors import PostrainError
from postrain.tasks.chat.messages import (
    Messages,
    checked_messages,
    ends_with_assistant,
    from_json,
    is_sharegpt,
    resembles_messages,
    without_nulls,
)
from postrain.tasks.chat.template_columns import (
    SPECIAL_COLUMNS,
    ordinary_advice,
    refuse_media,
    special_columns,
    template_arguments,
    tools_are_described,
    unused_notices,
)
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data import columns, demonstrations
from postrain.tasks.data.arrow_files import Dataset
from postrain.tasks.data.demonstrations import Demonstration, SplitRow
from postrain.tasks.data.sources import Source

Row = dict[str, Any]
_ROWS_FOR_SCHEMA = 256
_KIMI_TOOLS = "tools_ts_str"
_has_verl_answers: WeakKeyDictionary[Source, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class Prompt:
    """One row of the data, ready to be sampled from and scored.

    `content` is its text or its messages, and `ids` are the tokens that the model gets, after the chat template.
    `where` names the file and row for a message.
    """

    content: str | Messages
    ids: list[int]  # of a prompt far above `rollout.max_prompt_tokens`, only those of a beginning that is above it too
    columns: dict[str, Any]  # the rest of its row
    where: str
    answer: Any = None
    source: str = ""
    template_args: dict[str, Any] = field(default_factory=dict)  # the row's own, such as its tools
    notices: tuple[str, ...] = ()  # about input that the model does not see, although that is no error
    answer_is_nan: bool = False
    index: int = 0  # of the row in its source
    cell: dict[str, Any] = field(default_factory=dict)  # the prompt's column, as the source has it
    demonstration: Demonstration | None = None  # in SFT

    def row(self, own_answer: bool) -> dict[str, Any]:
        """Returns the columns and `answer`. A column that has this name already wins, unless `own_answer`."""
        answer = {} if self.answer is None and not own_answer else {"answer": self.answer}
        return self.columns | answer if own_answer else answer | self.columns

    def whole_row(self, own_answer: bool) -> dict[str, Any]:
        """Returns those and `prompt`, which is `content`. A prompt's column of another name is there as it was."""
        return self.cell | {"prompt": self.content} | self.row(own_answer)


def _answer_column(source: Source, row: Row) -> str | None:
    """Returns the answer's column. The source decides, so a row without an answer does not fall back to another."""
    if source not in _has_verl_answers:
        first_rows = map(source.__getitem__, range(min(len(source), _ROWS_FOR_SCHEMA)))
        named = columns.first_of(["reward_model", columns.VERL_ANSWER], source.columns) is not None
        _has_verl_answers[source] = named and any(columns.has_path(each, columns.VERL_ANSWER) for each in first_rows)
    if _has_verl_answers[source] or columns.has_path(row, columns.VERL_ANSWER):
        return columns.VERL_ANSWER
    return columns.first_of(columns.ANSWER_COLUMNS, source.columns)


def _prompt_of(row: Row, names: list[str], where: str, data: DataConfig) -> tuple[str, Any]:
    """Returns the prompt's column and its value. Beside a question, a conversation may be its worked solution."""
    column = columns.prompt_column(names, data) or ""
    value = from_json(row.get(column), where)
    if not data.prompt_column and ends_with_assistant(value):
        column = columns.first_of(columns.QUESTION_COLUMNS, names) or column
        value = from_json(row.get(column), where)
    if value is None:
        raise PostrainError(f"{where} has no {column}.")
    columns.check_nesting([value], where)
    return column, value


def _content(value: Any, row: Row, where: str, data: DataConfig, chat: bool) -> str | Messages:
    if isinstance(value, str) and value.strip():
        switches = [
            name for name, each in data.template_args.items() if each is not None or name not in SPECIAL_COLUMNS
        ]
        if not (chat or data.chat or switches) and data.system_prompt is None:
            return value
        value = [{"role": "user", "content": value}]
    messages = checked_messages(value, where, "prompt")
    own = row.get("system") if is_sharegpt(value[0]) else None  # ShareGPT keeps it in a column
    system = own if own and isinstance(own, str) else data.system_prompt
    if system is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _notices(content: str | Messages, arguments: Row, config: Config, tokenizer: Tokenizer) -> list[str]:
    if isinstance(content, str):
        if arguments and not config.env.reads_rows:
            return [
                f"The model does not see the row's {min(arguments)}, as the prompt is text. data.chat=true shows it."
            ]
        return []
    notices = []
    if "documents" in arguments and "documents" not in tokenizer.template.variables:
        notices.append("The model does not see the column documents, as its chat template has no place for them.")
    has_tools = "tools" in arguments or config.env.tools
    if has_tools and _KIMI_TOOLS in tokenizer.template.variables and _KIMI_TOOLS not in arguments:
        notices.append(
            "The model sees the tools as JSON. Its own tokenizer, which postrain does not run, would give them as "
            f"TypeScript. To train on that, put the text into the row's chat_template_kwargs as {_KIMI_TOOLS}."
        )
    if config.data.system_prompt not in (None, content[0]["content"]):
        notices.append("data.system_prompt is not used where a row has a system message of its own.")
    return notices


def _misses_system_column(row: Row, content: str | Messages) -> bool:
    texts = [content] if isinstance(content, str) else [message["content"] for message in content]
    return isinstance(system := row.get("system"), str) and not any(system.strip() in text for text in texts)


def read_prompt(source: Source, index: int, config: Config, tokenizer: Tokenizer) -> Prompt:
    """Reads a row, finds its prompt and answer, and tokenizes the prompt. A bad row raises a `PostrainError`."""
    row = source[index]
    where = source.where(index)
    data = config.data
    columns.check_nesting(row, where)
    unpadded = without_nulls(row) if isinstance(source, Dataset) else row

    split = demonstrations.split_row(unpadded, source.columns, where, data) if config.is_sft else None
    column, value = (split.column, split.prompt) if split else _prompt_of(unpadded, source.columns, where, data)
    is_question = column.strip().casefold() in columns.QUESTION_COLUMNS and tokenizer.has_template
    is_chat = is_question or bool(config.env.tools) or bool(split and not isinstance(split.rest, str))
    content = _content(value, row, where, data, is_chat)
    if split and not isinstance(content, str) and tokenizer.template.names_calls_by_id:
        content = demonstrations.with_named_ids(content)

    ordinary = {column, *(name for name, each in data.template_args.items() if each is None)}
    special = special_columns(unpadded, ordinary)
    refuse_media(special, content, where)
    arguments = template_arguments(special, where)
    notices = _notices(content, arguments, config, tokenizer) + unused_notices(special, arguments)
    if isinstance(value, str) and resembles_messages(value):
        notices.append("The prompt is read as text, since none of its objects has a role such as user.")
    if column != "system" and not config.env.reads_rows and _misses_system_column(row, content):
        notices.append("The model does not see the column system. Put its text into a system message of the prompt.")
    if split and isinstance(source, Dataset) and demonstrations.has_argument_objects(content, split.rest):
        notices.append(
            "Parquet gives the arguments of all tool calls one schema, which can reorder them and make 3.0 of 3. "
            "To train on them as they were written, store them as JSON text."
        )
    # Neither TRL nor verl hands a column of documents to the template, so one for a reward's use is no mistake.
    if "documents" in special and "documents" not in tokenizer.template.variables:
        arguments.pop("documents", None)
    tools = arguments.get("tools")
    if tools and config.env.tools:
        raise PostrainError(f"{where} has tools of its own, which would hide env.tools. {ordinary_advice('tools')}")
    if tools and "tools" not in tokenizer.template.variables and tools_are_described(tools, content):
        del arguments["tools"]

    answer_path = config.reward.answer_column or _answer_column(source, row)
    limit = config.rollout.max_length if split else config.rollout.max_prompt_tokens
    prompt = Prompt(
        content=content,
        ids=tokenizer.encode(content, where, arguments, limit),
        columns={name: row.get(name) for name in source.columns if name != column},
        where=where,
        answer=columns.answer_at(row, answer_path),
        answer_is_nan=columns.is_nan_at(row, answer_path),
        source=source.name,
        index=index,
        cell={column: value},
        template_args=arguments,
        notices=tuple(notices),
    )
    return _with_demonstration(prompt, split, tokenizer, limit) if split else prompt


def _with_demonstration(prompt: Prompt, split: SplitRow, tokenizer: Tokenizer, limit: int) -> Prompt:
    """Adds what SFT trains on, whose last words are the answer of a row that has no other."""
    if isinstance(prompt.content, str):
        shown = demonstrations.encode_text(prompt.ids, str(split.rest), prompt.where, tokenizer, limit)
    else:
        shown = demonstrations.encode_chat(prompt.content, split, prompt.template_args, prompt.where, tokenizer, limit)
    answer = shown.answer if prompt.answer is None else prompt.answer
    return replace(prompt, demonstration=shown, answer=answer, notices=prompt.notices + split.notices)
