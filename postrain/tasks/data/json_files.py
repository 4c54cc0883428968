"""Rows of JSONL and JSON files, with their values as written.

The datasets library would give each column one type, and so turn the answers 007 and 2024-01-01 into something else.
"""

import json
import math
from pathlib import Path
from typing import Any, Self

from postrain.errors import PostrainError
from postrain.support.files import read_text
from postrain.tasks.data.row_index import RowIndex

Row = dict[str, Any]
_MAX_JSON_BYTES = 1 << 30
_FLOAT_DIGITS = 17


class LongNumber(float):
    """A number that a float cannot hold. It computes as the nearest one, and prints as it was written."""

    _written: str

    def __new__(cls, written: Any) -> Self:
        number = super().__new__(cls, written)
        number._written = str(written)
        return number

    def __repr__(self) -> str:
        return self._written


def _number(written: str) -> float:
    value = float(written)
    digits = written.lower().partition("e")[0].replace(".", "").strip("-0")
    is_held = len(digits) <= _FLOAT_DIGITS and math.isfinite(value) and bool(value) == bool(digits)
    return value if is_held else LongNumber(written)


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> Row:
    values = dict(pairs)
    if len(values) < len(pairs) and (keys := [key for key, value in pairs if values[key] != value]):
        raise _RepeatedKey(keys[0])
    return values


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def parse_json(text: str, where: str, advice: str) -> Any:
    """Parses JSON without rounding long numbers, and refuses an object that has two values for one key."""
    try:
        return _DECODER.decode(text)
    except _RepeatedKey as error:
        raise PostrainError(f"{where} has two values for {error.args[0]!r} in one object. Remove one.") from None
    except (ValueError, RecursionError) as error:
        reason = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise PostrainError(f"{where} is not valid JSON: {reason}. {advice}") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise PostrainError(f'{where} must be an object such as {{"prompt": "..."}}, not {type(value).__name__}.')
    return value


def _parse_line(text: str, where: str) -> Row:
    return _as_row(parse_json(text.strip(), where, "Each line must be one whole object."), where)


class JsonLines:
    """A JSONL file. It is checked once when it is opened, and only the place of each row stays in memory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.warnings: list[str] = []
        self._index = RowIndex(path)
        columns: dict[str, None] = {}
        for line in self._index.lines():
            if line.text.strip():
                columns |= dict.fromkeys(_parse_line(line.text, f"{self.name}, line {line.number}"))
                self._index.add([line])
        self.columns = list(columns)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Row:
        return _parse_line(self._index.text(index), self.where(index))

    def where(self, index: int) -> str:
        return self._index.where(index)


class JsonList:
    """A JSON file with a list of rows. It is the one kind of file that is held in memory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.warnings: list[str] = []
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise PostrainError(f"{path} is larger than {_MAX_JSON_BYTES >> 30} GB. Save it as JSONL or Parquet.")
        rows = parse_json(read_text(path), self.name, "It must be a list of objects; for one per line, use .jsonl.")
        if not isinstance(rows, list):
            raise PostrainError(f'{path} must be a list of objects such as [{{"prompt": "..."}}].')
        self._rows = [_as_row(row, self.where(index)) for index, row in enumerate(rows)]
        self.columns = list({name: None for row in self._rows for name in row})

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"
