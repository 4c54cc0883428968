"""Where the rows of a text file lie, so that each can be read again exactly as it was when the file was opened."""

import os
import time
import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from postrain.errors import PostrainError

MAX_ROW_BYTES = 8 << 20
_COPY_PAUSE_S = 1.0


class Line(NamedTuple):
    number: int
    offset: int
    stored: bytes
    text: str


def _decoded(stored: bytes) -> str:
    return stored.decode("utf-8-sig").replace("\r\n", "\n")


class RowIndex:
    """The offsets of a text file's rows, by which each is read when it is needed.

    It keeps the file open, so that deleting it or moving another over it changes nothing. Each row has a checksum
    against edits in place. A file's date would prove neither an edit nor its absence.
    """

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._offsets = array("q")
        self._line_numbers = array("q")
        self._sizes = array("I")
        self._checksums = array("I")

    def lines(self) -> Iterator[Line]:
        """Reads the file from its start. Only the latest of these iterators may be used."""
        with open(self._descriptor, "rb", closefd=False) as file:
            offset = file.seek(0)
            for number, stored in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), b""), 1):
                if len(stored) > MAX_ROW_BYTES:
                    raise PostrainError(f"{self.name}, line {number} is longer than {MAX_ROW_BYTES >> 20} MB.")
                try:
                    text = _decoded(stored)
                except UnicodeDecodeError:
                    raise PostrainError(
                        f"{self.name}, line {number} is not UTF-8 text. Save the file as UTF-8."
                    ) from None
                yield Line(number, offset, stored, text)
                offset += len(stored)

    def add(self, lines: Sequence[Line]) -> None:
        """Notes a row that consists of these consecutive lines."""
        stored = b"".join(line.stored for line in lines)
        self._offsets.append(lines[0].offset)
        self._line_numbers.append(lines[0].number)
        self._sizes.append(len(stored))
        self._checksums.append(zlib.crc32(stored))

    def __len__(self) -> int:
        return len(self._offsets)

    def where(self, index: int) -> str:
        return f"{self.name}, line {self._line_numbers[index]}"

    def text(self, index: int) -> str:
        """Returns the row as it was when it was added, or raises if the file no longer has it."""
        end = self._offsets[index] + self._sizes[index]
        last_size = -1
        while (stored := self._unchanged(index, self._descriptor) or self._unchanged_at_path(index)) is None:
            size = min(self._path.stat().st_size if self._path.exists() else 0, end)
            if size <= last_size:
                raise PostrainError(
                    f"{self.where(index)} has changed since the run opened that file. "
                    "Restore the file, or leave it as it is now; then resume the run."
                )
            last_size = size
            time.sleep(_COPY_PAUSE_S)  # a copy of the same bytes empties the file, and then grows up to the row
        return _decoded(stored)

    def _unchanged(self, index: int, descriptor: int) -> bytes | None:
        with suppress(OSError):  # NFS drops an open file that another machine has replaced
            stored = os.pread(descriptor, self._sizes[index], self._offsets[index])
            if zlib.crc32(stored) == self._checksums[index]:
                return stored
        return None

    def _unchanged_at_path(self, index: int) -> bytes | None:
        with suppress(OSError), self._path.open("rb") as file:
            return self._unchanged(index, file.fileno())
        return None
