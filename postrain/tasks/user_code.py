"""Loads a function or class that a setting names as `file.py:name`."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, suggest
from postrain.support.cache import leave, note_of
from postrain.support.redaction import redacted
from postrain.tasks.user_modules import Snapshot


def _path(name: str) -> Path:
    return Path(name.rpartition(":")[0]).expanduser().absolute()


def describe(error: BaseException, name: str) -> str:
    """Returns the error as text, with the last line of the user's file that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(_path(name))]
    line = f" ({_path(name)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {redacted(str(error)):.300}{line}"


def has_run(name: str) -> bool:
    """Whether this user has had postrain run that function or class before."""
    return note_of("own_code", _path(name), name.rpartition(":")[2]).exists()


def folder_of(name: str) -> Path:
    """Returns the folder whose modules the file can import. As for a script, a link's target decides."""
    return _path(name).resolve().parent


def words_of(name: str, snapshot: Snapshot) -> set[str]:
    return snapshot.words(_path(name))


def load(name: str, key: str, snapshot: Snapshot | None = None) -> Callable[..., Any]:
    """Returns the function or class. Its file and that file's imports are read anew, unless `snapshot` has them."""
    file, _, attribute = name.rpartition(":")
    path = _path(name)
    if not file.endswith(".py"):
        raise PostrainError(f"{key}={name} must have the form file.py:name.")
    snapshot = snapshot or Snapshot(folder_of(name))
    if not snapshot.has(path) and not path.is_file():
        raise PostrainError(f"{key}: there is no file {file}.")
    try:
        module = snapshot.load(path)
    except (Exception, SystemExit) as error:
        raise PostrainError(f"{key}: {file} does not import. {describe(error, name)}") from None
    defined = {label: value for label, value in vars(module).items() if callable(value)}
    if attribute not in defined:
        raise PostrainError(f"{key}: {file} does not define {attribute}. {suggest(attribute, defined)}")
    leave(note_of("own_code", path, attribute))
    return defined[attribute]
