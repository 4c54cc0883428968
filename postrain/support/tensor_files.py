"""Safetensors files. The format has no checksum, so postrain puts one into the metadata of its models and adapters."""

import hashlib
import json
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from postrain.errors import PostrainError
from postrain.support.threads import leaving_a_core

FLOATS = ("F32", "BF16", "F16")
_METADATA = "__metadata__"
_CHECKSUM = "postrain_crc32"
_TYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}
_HUB_BLOB = re.compile(r"blobs/([0-9a-f]{64})$")
_CHUNK_BYTES = 1 << 24
_PARTS_AHEAD = 8


@dataclass(frozen=True)
class Streamed:
    """A tensor that is made while it is written.

    `parts()` yields its values in order. A part must not change after that, as it is written while others are made.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_safetensors(path: Path) -> Any:
    """Returns `safe_open` of a file, or raises an error that says whether the file is missing or damaged."""
    try:
        return safe_open(path, framework="pt")
    except FileNotFoundError:
        raise PostrainError(f"{path} is missing.") from None
    except (SafetensorError, OSError) as error:
        raise PostrainError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from None


def _header(entries: dict[str, Any], checksum: int) -> bytes:
    encoded = json.dumps({_METADATA: {"format": "pt", _CHECKSUM: f"{checksum:08x}"}, **entries}).encode()
    encoded = encoded.ljust(8 * math.ceil(len(encoded) / 8))
    return len(encoded).to_bytes(8, "little") + encoded


def _entries_checksum(entries: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries).encode())


@dataclass
class _Writer:
    """Appends tensors to a file, and continues its checksum."""

    file: BinaryIO
    checksum: int

    def write(self, tensor: Tensor) -> None:
        content = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
        self.checksum = zlib.crc32(content, self.checksum)
        self.file.write(content)

    def stream(self, tensor: Streamed) -> None:
        """Writes each part in a second thread, while this one makes the next parts."""
        waiting = deque[Future[None]]()
        with leaving_a_core(), ThreadPoolExecutor(1) as thread:
            for part in tensor.parts():
                waiting.append(thread.submit(self.write, part))
                if len(waiting) > _PARTS_AHEAD:
                    waiting.popleft().result()
            for each in waiting:
                each.result()
        # This starts the disk's writing, and frees the cache of what it has written for the next tensors.
        os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_tensors(path: Path, tensors: Callable[[], Iterable[tuple[str, Tensor | Streamed]]]) -> None:
    """Writes a safetensors file with a checksum, from the `(name, tensor)` pairs that `tensors()` yields.

    It passes over them twice, so they need not all be in memory. Give wider types first, for alignment.
    """
    entries = {}
    end = 0
    for name, tensor in tensors():
        start = end
        end = end + tensor.nbytes
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    with path.open("wb") as file:
        file.seek(len(_header(entries, 0)))
        writer = _Writer(file, _entries_checksum(entries))
        for _, tensor in tensors():
            if isinstance(tensor, Streamed):
                writer.stream(tensor)
            else:
                writer.write(tensor)
        file.seek(0)
        file.write(_header(entries, writer.checksum))


def verify_tensors(path: Path) -> None:
    """Raises if a file does not match its checksum. A file that has none passes.

    That is postrain's own checksum, or the hub's, after which the hub's cache names each file.
    """
    with open_safetensors(path) as opened, path.open("rb") as file:
        if recorded := (opened.metadata() or {}).get(_CHECKSUM):
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            del entries[_METADATA]
            checksum = _entries_checksum(entries)
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
            intact = recorded == f"{checksum:08x}"
        else:
            blob = _HUB_BLOB.search(str(path.readlink())) if path.is_symlink() else None
            intact = not blob or hashlib.file_digest(file, "sha256").hexdigest() == blob[1]
    if not intact:
        raise PostrainError(
            f"{path} is damaged: it does not match its checksum. Replace it, or if it was edited on purpose, "
            "set checks.weights=false."
        )
