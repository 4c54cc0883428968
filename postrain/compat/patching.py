"""Replaces an attribute of a module or class for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets `owner.name` in the block, and puts the original back however the block ends.

    Raises `KeyError` unless `owner` itself defines `name`: to patch a name that has moved would do nothing.
    """
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
