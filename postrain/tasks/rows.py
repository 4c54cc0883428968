"""Makes a tokenized prompt of one row."""

from dataclasses import dataclass
from typing import Any

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.tasks import columns
from postrain.tasks.sources import Source
from postrain.tasks.text import Messages, Tokenizer


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    ids: list[int]
    columns: dict[str, Any]  # the rest of its row
    where: str
    answer: Any = None
    source: str = ""

    def row(self, own_answer: bool) -> dict[str, Any]:
        """The columns with `answer`. One that has this name already stays as it is, unless `own_answer`."""
        answer = {} if self.answer is None and not own_answer else {"answer": self.answer}
        return self.columns | answer if own_answer else answer | self.columns


def read_prompt(source: Source, index: int, config: Config, tokenizer: Tokenizer) -> Prompt:
    row, where, data = source[index], source.where(index), config.data
    column = columns.prompt_column(source.columns, data) or ""
    columns.check_nesting(row, where)
    if row.get(column) is None:
        raise PostrainError(f"{where} has no {column}.")
    is_question = column.strip().casefold() in ("question", "problem") and tokenizer.has_template
    content = columns.as_content(row[column], where, data, chat=is_question)
    others = {name: row.get(name) for name in source.columns if name != column}
    answer = columns.answer_of(row, source.columns, config.reward.answer_column)
    return Prompt(content, tokenizer.encode(content, where), others, where, answer, source.name)
