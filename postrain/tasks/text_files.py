"""Rows of JSONL, JSON and CSV files, with their values as written.

The datasets library would give each column one type, and so turn the answers 007 and 2024-01-01 into something else.
"""

import csv
import json
import re
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from postrain.errors import PostrainError
from postrain.files import read_text

Row = dict[str, Any]
MAX_ROW_BYTES = 8 << 20
_MAX_JSON_BYTES = 1 << 30


def _parse_json(text: str, where: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise PostrainError(f"{where} is not valid JSON: {reason}. {advice}") from None


def _as_row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise PostrainError(f'{where} must be an object such as {{"prompt": "..."}}, not {type(value).__name__}.')
    return value


class _Indexed:
    """Checks a file once, and keeps only where each row starts."""

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path.absolute()
        self._stamp, self._offsets, self._lines = self._modified(), array("q"), array("q")
        self._line = 0
        columns: dict[str, None] = {}
        with path.open("rb") as file:
            self._read_header(file)
            while True:
                offset, line = file.tell(), self._line + 1
                if not file.peek(1):
                    break
                if (row := self._read_row(file)) is not None:
                    columns |= dict.fromkeys(row)
                    self._offsets.append(offset)
                    self._lines.append(line)
        self.columns = list(columns)

    def _read_header(self, file: BinaryIO) -> None:
        pass

    def _read_row(self, file: BinaryIO) -> Row | None:
        """None for a blank one."""
        raise NotImplementedError

    def _read_line(self, file: BinaryIO) -> str:
        line = file.readline(MAX_ROW_BYTES + 1)
        self._line += 1
        if len(line) > MAX_ROW_BYTES:
            raise PostrainError(f"{self.name}, line {self._line} is longer than {MAX_ROW_BYTES >> 20} MB.")
        try:
            return line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise PostrainError(f"{self.name}, line {self._line} is not UTF-8 text. Save the file as UTF-8.") from None

    def _modified(self) -> int | None:
        return self._path.stat().st_mtime_ns if self._path.exists() else None

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Row:
        if self._modified() != self._stamp:
            raise PostrainError(f"{self.name} changed while the run was reading it. Resume the run to read it again.")
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            return self._read_row(file) or {}

    def where(self, index: int) -> str:
        return f"{self.name}, line {self._lines[index]}"


class JsonLines(_Indexed):
    def _read_row(self, file: BinaryIO) -> Row | None:
        if not (text := self._read_line(file).strip()):
            return None
        where = f"{self.name}, line {self._line}"
        return _as_row(_parse_json(text, where, "Each line must be one whole object."), where)


class Csv(_Indexed):
    """Every value is text, but for a list of messages in JSON. The separator is whichever reveals a prompt column."""

    def __init__(self, path: Path, has_prompt: Callable[[list[str]], bool]) -> None:
        self._has_prompt = has_prompt
        csv.field_size_limit(MAX_ROW_BYTES)
        super().__init__(path)

    def _read_header(self, file: BinaryIO) -> None:
        line = next((text for text in self._text_lines(file) if text.strip(" \n,;\t")), "")
        if "\r" in line:
            raise PostrainError(f"{self.name} ends its lines with carriage returns alone. Save it as CSV UTF-8.")
        options = {
            mark: [name.strip() for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True))]
            for mark in ",;\t|"
        }
        self._separator = max(options, key=lambda mark: (self._has_prompt(options[mark]), len(options[mark])))
        self._header = options[self._separator]
        if not self._has_prompt(self._header):
            raise PostrainError(
                f"{self.name}, line {self._line} must be the header, but {line.strip()!r:.80} names no prompt column. "
                "Remove what is above the header, or set data.prompt_column."
            )
        if twice := [name for name in self._header if name and self._header.count(name) > 1]:
            raise PostrainError(f"{self.name} has two columns named {twice[0]}.")

    def _text_lines(self, file: BinaryIO) -> Iterator[str]:
        return (line.replace("\r\n", "\n") for line in iter(partial(self._read_line, file), ""))

    def _read_row(self, file: BinaryIO) -> Row | None:
        where = f"{self.name}, line {self._line + 1}"
        try:
            cells = next(
                csv.reader(self._text_lines(file), delimiter=self._separator, skipinitialspace=True, strict=True), []
            )
        except csv.Error as error:
            raise PostrainError(f"{where} is not valid CSV: {error}. Check its quotation marks.") from None
        if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == self._header:
            return None
        if len(cells) != len(self._header):
            raise PostrainError(
                f"{where} has {len(cells)} cells, and the header {len(self._header)}. "
                f"Put a cell that contains {self._separator!r} in quotation marks."
            )
        return {name: _cell(cell, where) for name, cell in zip(self._header, cells, strict=True) if name}


def _cell(text: str, where: str) -> Any:
    if re.match(r"\s*\[\s*\{", text) and ('"role"' in text or "'role'" in text):
        return _parse_json(text, f"{where}: a list of messages", "Write it with json.dumps.")
    return text or None


class JsonList:
    """The one kind of file that is held in memory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise PostrainError(f"{path} is larger than {_MAX_JSON_BYTES >> 30} GB. Save it as JSONL or Parquet.")
        rows = _parse_json(read_text(path), self.name, "It must be a list of objects; for one per line, use .jsonl.")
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
