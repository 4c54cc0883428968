"""The exception that commands report without a traceback, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class PostrainError(Exception):
    """A fault whose message is all that the user needs: it names the key, file, row or tensor, and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from an unknown word to the valid ones."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from: {', '.join(known)}."


def some_of(names: Iterable[str]) -> str:
    """The first few of possibly thousands of names."""
    listed, limit = sorted(names), 3
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
