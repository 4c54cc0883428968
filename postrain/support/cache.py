"""The user's cache folder: models that postrain made, and notes on files that it has seen."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "postrain"
    return Path(os.environ.get("POSTRAIN_CACHE") or default).absolute()


def note_of(kind: str, *facts: object) -> Path:
    """An empty file, which exists once it has been left."""
    return cache_folder() / kind / hashlib.sha256(repr(facts).encode()).hexdigest()


def leave(note: Path) -> None:
    with suppress(OSError):  # a cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
