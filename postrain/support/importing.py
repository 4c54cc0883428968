"""Imports the large libraries faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keeps the garbage collector from going over the modules that the block imports, then and later.

    That is a fifth of the time that an engine's import takes. Use it before the process holds anything large, since
    what is alive at the block's end is never collected as part of a cycle.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
