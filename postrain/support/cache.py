"""The user's cache folder: models that postrain made, and notes on files that it has seen."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    """Returns POSTRAIN_CACHE, or else `postrain` in the user's cache folder. It need not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "postrain"
    return Path(os.environ.get("POSTRAIN_CACHE") or default).absolute()


def note_of(kind: str, *facts: object) -> Path:
    """Returns the path of an empty file that stands for these facts. It exists once `leave` has been called on it.

    A slow check leaves a note of what it has passed, so that a later run with the same facts can skip it.
    """
    return cache_folder() / kind / hashlib.sha256(repr(facts).encode()).hexdigest()


def leave(note: Path) -> None:
    """Creates the file that `note_of` named, if the cache can be written."""
    with suppress(OSError):  # a cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
