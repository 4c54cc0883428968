"""Reading users' files with errors that name them, and writing so that no reader sees half a result."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from postrain.errors import PostrainError

_DRAFT = ".draft"


def read_text(path: Path) -> str:
    """Returns a UTF-8 file's text, without the byte order mark that some editors put first."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PostrainError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise PostrainError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise PostrainError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise PostrainError(f"{path} must hold a JSON object.")
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise PostrainError(f"{path} is not valid YAML: {' '.join(str(error).split()):.200}") from None
    if not isinstance(content, dict):
        raise PostrainError(f"{path} must hold settings by name.")
    return content


def write_json(path: Path, content: Any) -> None:
    """Writes a JSON file atomically: a reader finds the old file or the whole new one."""
    with staged(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of files, outlast a crash of the machine."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Flushes a finished file or folder to the disk, and then renames it to `path`."""
    for each in (*draft.rglob("*"), draft):
        flush(each)
    draft.replace(path)
    flush(path.parent)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` in the block into an error that names `path`. A full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        other = f" ({error.filename})" if error.filename and _DRAFT not in str(error.filename) else ""
        raise PostrainError(f"Cannot write {path}: {error.strerror}{other}.") from None


@contextmanager
def locking(path: Path, wait: bool) -> Iterator[None]:
    """Holds a lock on `path` for the block. The system frees it however its holder ends.

    Without `wait`, a lock that is held already raises `filelock.Timeout`.
    """
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)  # a marker file would outlast a killed run
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK):
            raise
        raise PostrainError(f"Cannot lock {path}. Mount its file system with support for flock.") from None
    try:
        yield
    finally:
        lock.release()


def draft_of(path: Path, writer: str) -> Path:
    """Returns a hidden sibling of `path`, at which one writer can prepare it."""
    return path.with_name(f".{path.name}.{writer}{_DRAFT}")


def remove(path: Path) -> None:
    """Removes a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def remove_drafts(folder: Path, of: str = "*") -> None:
    """Removes the drafts that a killed writer left. Hold the lock that writers take."""
    for draft in folder.glob(f".{of}.*{_DRAFT}"):
        remove(draft)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden sibling for the caller to create, as a file or a folder, and renames it to `path` on success."""
    draft = draft_of(path, uuid.uuid4().hex[:8])
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            publish(draft, path)
        finally:
            remove(draft)
