"""The limits that a setting declares beside its default, as in `rank: int = limited(16, AtLeast(1), AtMost(512))`.

OmegaConf checks the keys and types, which leaves only these comparisons. pydantic would not shorten them: OmegaConf
refuses the `Literal` from which it reads choices, and its error for NaN or infinity does not carry the lower bound, so
wording the messages would take a second look at each field. It would also add about 0.15 s to every command.
"""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Protocol

from postrain.errors import PostrainError, suggest


class Limit(Protocol):
    def check(self, key: str, value: Any) -> None:
        """Raises a `PostrainError` that names the dotted `key` if `value` is outside the limit."""


class OneOf:
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def check(self, key: str, value: str) -> None:
        if value not in self.choices:
            raise PostrainError(f"{key}={value} is not supported. {suggest(value, self.choices)}")


def is_own(name: str) -> bool:
    """Whether a setting names the user's code, as `file.py:name`."""
    return ".py:" in name


class OneOfOrOwn(OneOf):
    def check(self, key: str, value: str) -> None:
        if not is_own(value) and value not in self.choices:
            raise PostrainError(
                f"{key}={value} is neither file.py:function nor built in. {suggest(value, self.choices)}"
            )


@dataclass(frozen=True)
class AtLeast:
    """A finite number from `least` upward."""

    least: float

    def check(self, key: str, value: float) -> None:
        if not self.least <= value < math.inf:
            raise PostrainError(f"{key}={value} must be a finite number of at least {self.least}.")


@dataclass(frozen=True)
class AtMost:
    """An upper bound. It goes after `AtLeast` or `Positive`, which refuse NaN."""

    most: float

    def check(self, key: str, value: float) -> None:
        if value > self.most:
            raise PostrainError(f"{key}={value} must be at most {self.most}.")


@dataclass(frozen=True)
class Positive:
    allow_infinity: bool = False

    def check(self, key: str, value: float) -> None:
        if not value > 0:
            raise PostrainError(f"{key}={value} must be above 0.")
        if value == math.inf and not self.allow_infinity:
            raise PostrainError(f"{key}={value} must be finite.")


class NotBlank:
    def check(self, key: str, value: str) -> None:
        if not value.strip():
            raise PostrainError(f"{key} is empty. If a shell variable stands there, it is not set.")


def limited[T](default: T, *limits: Limit) -> T:
    """Returns a dataclass field with this default, whose value `check_limits` holds to the limits in their order."""
    return field(default=default, metadata={"limits": limits})


def check_limits(section: Any, prefix: str = "") -> None:
    """Checks each field of a dataclass, and of those inside it, against its limits. None is within any limit."""
    for setting in fields(section):
        key = prefix + setting.name
        value = getattr(section, setting.name)
        if is_dataclass(value):
            check_limits(value, f"{key}.")
        elif value is not None:
            for limit in setting.metadata.get("limits", ()):
                limit.check(key, value)
