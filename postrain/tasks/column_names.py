"""Finds a column by its name, however a file spells it."""

from collections.abc import Iterable


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """Returns the name that matches in any case, and exactly if possible."""
    found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    return wanted if wanted in found else next(iter(found), None)


def first_of(candidates: Iterable[str], names: list[str]) -> str | None:
    """Returns the first of the candidates that is among the columns, spelled as it is there."""
    return next((name for wanted in candidates if (name := find_column(wanted, names))), None)
