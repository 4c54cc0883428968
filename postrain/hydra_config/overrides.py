"""Reads the `key=value` arguments of a command line, with paths and text as people type them."""

import os
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from postrain.config import Config
from postrain.errors import PostrainError, suggest

_PATH_LISTS = {"data.train", "data.eval", "reward.fn"}
_PATHS = {"model.path", "lora.init_from", "env.cls", *_PATH_LISTS}
# A comma before `key=` is part of the name of a sweep's arm.
_BETWEEN_PATHS = re.compile(r",(?![\w.]+=)")
_LIST = re.compile(r"\[([^][]*)\]")
_SWEEP_FUNCTION = re.compile(r"(choice|glob|sort|shuffle|tag)\(")
_TEXT_KEYS = {
    f"{section.name}.{field.name}"
    for section in fields(Config)
    for field in fields(getattr(Config(), section.name))
    if field.type in (str, str | None)
}


def check_key(key: str) -> None:
    """Refuses a dotted key that is no setting, and names the nearest one."""
    node: Any = Config()
    walked: list[str] = []
    for part in key.split("."):
        if not is_dataclass(node):
            return  # data.generator takes any keys
        names = [field.name for field in fields(node)]
        if part not in names:
            choices = [".".join([*walked, name]) for name in names]
            raise PostrainError(f"There is no setting {key}. {suggest('.'.join([*walked, part]), choices)}")
        node = getattr(node, part)
        walked.append(part)


def quote(text: str) -> str:
    """Returns the text as a quoted string of Hydra's grammar, in which no sign has a meaning."""
    return QuotedString(text, Quote.single).with_quotes()


def _parse(argument: str) -> Override | None:
    """Returns the argument as Hydra reads it, or None if Hydra cannot."""
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except HydraException:
        return None


def _quote_paths(text: str) -> str:
    """Quotes those of the paths between commas that Hydra cannot read, so that `null` keeps its meaning."""
    paths = [path.strip() for path in _BETWEEN_PATHS.split(text)]
    readable = [_parse(f"key={path}") and "," not in path for path in paths]
    return ",".join(path if plain else quote(path) for path, plain in zip(paths, readable, strict=True))


def with_quotes(argument: str, sweeping: bool = False) -> str:
    """Quotes a path or text that Hydra's grammar has no place for, as one with `~`, `=` or an accent."""
    prefix, equals, value = argument.partition("=")
    key = prefix.lstrip("+")
    if not equals or key not in _TEXT_KEYS | _PATHS or value.startswith(("'", '"')):
        return argument
    if key in _PATHS and "," in value and os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return f"{prefix}={quote(value)}"
    if override := _parse(argument):
        brackets_are_text = key in _TEXT_KEYS and not override.is_sweep_override() and value.startswith(("[", "{"))
        return f"{prefix}={quote(value)}" if brackets_are_text else argument
    if key in _PATH_LISTS and value.startswith("["):
        return f"{prefix}={_LIST.sub(lambda listed: f'[{_quote_paths(listed[1])}]', value)}"
    if key in _PATHS:
        return argument if _SWEEP_FUNCTION.match(value) else f"{prefix}={_quote_paths(value)}"
    if sweeping and "," in value and key != "run.dir":
        return argument  # one text or several: the user has to say
    return f"{prefix}={quote(value)}"


def unreadable(argument: str) -> PostrainError:
    """Returns the error for an argument that does not fit Hydra's grammar."""
    return PostrainError(
        f"Cannot read the argument {argument}. Write key=value, and quote a value that has commas, "
        """brackets or other signs twice: key="'a, b'"."""
    )


def parse_overrides(arguments: Sequence[str], sweeping: bool = False) -> list[Override]:
    """Parses `key=value` arguments, and refuses unknown keys. `sweeping` says that commas may separate a sweep's arms.

    Hydra would advise adding an unknown key with a plus sign, after which it did nothing.
    """
    overrides = []
    for argument in arguments:
        if (override := _parse(with_quotes(argument, sweeping))) is None:
            raise unreadable(argument)
        if override.key_or_group.partition(".")[0].partition("/")[0] not in ("experiment", "hydra"):
            check_key(override.key_or_group)
        overrides.append(override)
    return overrides
