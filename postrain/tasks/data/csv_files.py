"""Rows of CSV and TSV files, with their cells as written."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.tasks.chat.messages import JSON_ADVICE, is_conversation
from postrain.tasks.data.json_files import Row, parse_json
from postrain.tasks.data.row_index import MAX_ROW_BYTES, Line, RowIndex

_WRITTEN_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'
_WRITTEN_TSV_ROW = re.compile(rf"{_WRITTEN_CELL}(?:\t{_WRITTEN_CELL})*\n?")  # as pandas or Excel would quote it
_INCHES = re.compile(r'\b\d[\dx.]*"(\t|$)')
_NUMBER = re.compile(r'[" ]*[-+]?\d[\d.,]*\s*')
_MAX_TABLE_LINES = 20  # in a cell; more lines with the file's own columns are its rows


class Csv:
    """A CSV or TSV file.

    Every value is text, but for a list of messages in JSON. The separator is whichever reveals a prompt column.
    """

    def __init__(self, path: Path, prompt_column: Callable[[list[str]], str | None]) -> None:
        self.name = str(path)
        self.warnings: list[str] = []
        self._index = RowIndex(path)
        csv.field_size_limit(MAX_ROW_BYTES)
        self._read_header("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", prompt_column)
        self.columns = [name for name in self._header if name]
        self._quoted = self._uses_quoting()
        self._index_rows()

    def _read_header(self, separators: str, prompt_column: Callable[[list[str]], str | None]) -> None:
        line = next((line for line in self._index.lines() if line.text.strip(" \n,;\t")), None)
        if line is None:
            raise PostrainError(f"{self.name} has no rows.")
        if "\r" in line.text:
            raise PostrainError(f"{self.name} ends its lines with carriage returns alone. Save it as CSV UTF-8.")
        options = {
            mark: [name.strip() for name in next(csv.reader([line.text], delimiter=mark, skipinitialspace=True))]
            for mark in separators
        }
        self._separator = max(options, key=lambda mark: (prompt_column(options[mark]) is not None, len(options[mark])))
        self._header = options[self._separator]
        self._header_line = line
        self._padded = any(
            name.startswith(" ") for name in next(csv.reader([line.text], delimiter=self._separator))[1:]
        )
        self._prompt_column = prompt_column(self._header)
        if self._prompt_column is None:
            raise PostrainError(
                f"{self.name}, line {line.number} must be the header, but {line.text.strip()!r:.80} names no prompt "
                "column. Remove what is above the header, or set data.prompt_column."
            )
        if twice := [name for name in self._header if name and self._header.count(name) > 1]:
            raise PostrainError(f"{self.name} has two columns named {twice[0]}.")

    def _body(self) -> Iterator[Line]:
        return islice(self._index.lines(), self._header_line.number, None)

    def _records(self, quoted: bool) -> Iterator[tuple[list[Line], list[str]]]:
        """The lines and cells of each row that is neither blank nor the header again."""
        lines: list[Line] = []

        def texts() -> Iterator[str]:
            for line in self._body():
                lines.append(line)
                yield line.text

        try:
            for cells in self._reader(texts(), quoted, skip_spaces=True):
                if any(stripped := [cell.strip() for cell in cells]) and stripped != self._header:
                    self._require_width(cells, lines[0])
                    yield lines.copy(), cells
                lines.clear()
        except csv.Error as error:
            where = f"{self.name}, line {lines[0].number}"
            raise PostrainError(f"{where} is not valid CSV: {error}. Check its quotation marks.") from None

    def _reader(self, texts: Iterator[str], quoted: bool, skip_spaces: bool) -> Iterator[list[str]]:
        return csv.reader(
            texts,
            delimiter=self._separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=skip_spaces,
            strict=True,
        )

    def _require_width(self, cells: list[str], line: Line) -> None:
        if len(cells) != len(self._header):
            raise PostrainError(
                f"{self.name}, line {line.number} has {len(cells)} cells, and the header {len(self._header)}. "
                f"Give each row all its cells, and put one that contains {self._separator!r} in quotation marks."
            )

    def _trial(self, quoted: bool) -> tuple[bool, int]:
        """Whether this reading gets through the file, and the last line that it accepts."""
        reached = 0
        with suppress(PostrainError):
            for lines, _ in self._records(quoted):
                reached = lines[-1].number
            return True, reached
        return False, reached

    def _uses_quoting(self) -> bool:
        """Whether quotation marks enclose cells. In many TSV files they are only text."""
        if not any('"' in line.text for line in self._body()):
            return True
        without_quoting = self._trial(quoted=False)
        every_line_is_a_row, _ = without_quoting
        if self._separator != "\t" or '"' in self._header_line.text:
            if every_line_is_a_row and len(self._header) > 1 and (merged := self._first_merged()):
                self._warn_of(merged, quoted=True)
            return True
        with_quoting = self._trial(quoted=True)
        if not (every_line_is_a_row and with_quoting[0]):
            return with_quoting >= without_quoting  # if both fail, the later error is the true one
        return self._was_written_with_quoting()

    def _was_written_with_quoting(self) -> bool:
        """Decides for a TSV file that is valid in both readings."""
        rows = (_joined(lines) for lines, _ in self._records(quoted=True))
        if not all(_WRITTEN_TSV_ROW.fullmatch(row.replace("\t ", "\t") if self._padded else row) for row in rows):
            return False
        if not (merged := self._first_merged()):
            self._warn_of_needless_quotes()
            return True
        doubles_quotes = any('""' in line.text for line in self._body())
        quoted = doubles_quotes or len(self._header) == 1 or not all(_are_rows(*row) for row in self._merged())
        self._warn_of(merged, quoted)
        return quoted

    def _merged(self) -> Iterator[tuple[list[Line], list[str]]]:
        """The lines and cells of each row that quoting extends over several lines."""
        return ((lines, cells) for lines, cells in self._records(quoted=True) if len(lines) > 1)

    def _first_merged(self) -> list[Line]:
        return next((lines for lines, _ in self._merged()), [])

    def _warn_of(self, lines: list[Line], quoted: bool) -> None:
        reading = "one row with a quoted cell" if quoted else "rows of their own, with quotation marks as text"
        self.warnings.append(
            f"{self.name}, lines {lines[0].number} to {lines[-1].number} could be one row or several, and are read as "
            f"{reading}. To leave no doubt, save the file as JSONL, or with every cell in quotation marks."
        )

    def _warn_of_needless_quotes(self) -> None:
        for lines, cells in self._records(quoted=False):
            if needless := [cell for cell in cells if re.fullmatch(r'"[^",]+"', cell)]:
                self.warnings.append(
                    f"{self.name}, line {lines[0].number}: {needless[0]:.40} is read without its quotation marks. "
                    "If they belong to the text, save the file as JSONL."
                )
                return

    def _index_rows(self) -> None:
        unnamed = [place for place, name in enumerate(self._header) if place and not name]  # the first numbers the rows
        for lines, cells in self._records(self._quoted):
            self._row(cells, f"{self.name}, line {lines[0].number}")
            self._index.add(lines)
            if stray := [cells[place] for place in unnamed if cells[place].strip()]:
                self.warnings.append(
                    f"{self.name}, line {lines[0].number} has {stray[0]!r:.40} in a column without a name. "
                    "Such columns are not read: name it in the header, or quote the cell that this is a part of."
                )
                unnamed = []

    def _cells(self, text: str) -> list[str]:
        """Keeps a cell's leading spaces, unless the header has them too or a quoted cell follows them."""
        trimmed = next(self._reader(io.StringIO(text), self._quoted, skip_spaces=True))
        if not self._padded:
            with suppress(csv.Error):
                whole = next(self._reader(io.StringIO(text), self._quoted, skip_spaces=False))
                if [cell.lstrip(" ") for cell in whole] == [cell.lstrip(" ") for cell in trimmed]:
                    return whole
        if not (self._padded and self._header_line.text.startswith(" ")) and (indent := re.match(r' ++(?!")', text)):
            trimmed[0] = indent[0] + trimmed[0]  # no separator comes before it
        return trimmed

    def _row(self, cells: list[str], where: str) -> Row:
        pairs = zip(self._header, cells, strict=True)
        return {name: _value(cell, where, name == self._prompt_column) for name, cell in pairs if name}

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Row:
        return self._row(self._cells(self._index.text(index)), self.where(index))

    def where(self, index: int) -> str:
        return self._index.where(index)


def _joined(lines: list[Line]) -> str:
    return "".join(line.text for line in lines)


def _are_rows(lines: list[Line], cells: list[str]) -> bool:
    """Whether lines of a TSV file that quoting would join to these cells look like rows of their own.

    They do if the closing quotation mark stands for inches or is far away, unless the lines are indented code, a
    cell would be a quotation mark alone, or all lines but one have text where the joined row has a number.
    """
    if any(line.text.startswith("\t") for line in lines[1:]) or '"' in re.split("[\t\n]", _joined(lines)):
        return False
    numbers = [place for place, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    rows = [line.text.split("\t") for line in lines if line.text.count("\t") == len(cells) - 1]
    fitting = sum(all(_NUMBER.fullmatch(row[place]) for place in numbers) for row in rows)
    return fitting > 1 and (len(rows) > _MAX_TABLE_LINES or _INCHES.search(lines[-1].text) is not None)


def _value(cell: str, where: str, is_prompt: bool) -> Any:
    has_roles = re.match(r"\s*\[\s*\{", cell) and ('"role"' in cell or "'role'" in cell)
    if not has_roles or (is_prompt and not is_conversation(cell)):
        return cell if cell.strip(" ") else None
    try:
        messages = parse_json(cell, f"{where}: a list of messages", JSON_ADVICE)
    except PostrainError:
        if is_prompt:
            raise
        return cell
    return messages if is_prompt or all(isinstance(each, dict) and "content" in each for each in messages) else cell
