"""Loads a function or class that a setting names as `file.py:name`."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from postrain.cache import leave, note_of
from postrain.errors import PostrainError, suggest
from postrain.redaction import redacted


def _path(name: str) -> Path:
    return Path(name.rpartition(":")[0]).expanduser().absolute()


def describe(error: BaseException, name: str) -> str:
    """The error, with the last line of the user's file that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(_path(name))]
    line = f" ({_path(name)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {redacted(str(error)):.300}{line}"


def has_run(name: str) -> bool:
    """Whether this user has had postrain run that function or class before."""
    return note_of("own_code", _path(name), name.rpartition(":")[2]).exists()


def load(name: str, key: str) -> Callable[..., Any]:
    (file, _, attribute), path = name.rpartition(":"), _path(name)
    if not file.endswith(".py"):
        raise PostrainError(f"{key}={name} must have the form file.py:name.")
    spec = importlib.util.spec_from_file_location(f"postrain_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise PostrainError(f"{key}: there is no file {file}.")
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise PostrainError(f"{key}: {file} does not import. {describe(error, name)}") from None
    defined = {label: value for label, value in vars(module).items() if callable(value)}
    if attribute not in defined:
        raise PostrainError(f"{key}: {file} does not define {attribute}. {suggest(attribute, defined)}")
    leave(note_of("own_code", path, attribute))
    return defined[attribute]
