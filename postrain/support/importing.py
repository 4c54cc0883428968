"""Imports the large libraries faster."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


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


@contextmanager
def hidden_modules(names: Iterable[str]) -> Iterator[None]:
    """Makes packages look absent in the block, so that a library which can do without them does not import them."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in names if name not in modules]
    modules.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        for name in hidden:
            del modules[name]
