"""The guard's findings in a run, and the settings that its rollbacks have changed."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from postrain.config import Config, value_of
from postrain.errors import PostrainError
from postrain.support.files import read_json, write_json


@dataclass(frozen=True)
class Event:
    """One entry of guard.json: a finding of the guard, and the `action` that was taken."""

    kind: str
    step: int
    evidence: str
    cause: str
    overrides: dict[str, Any]
    healthy_version: int
    action: str
    rolled_back_to: int | None = None
    replaced: dict[str, Any] = field(default_factory=dict)  # the values that a rollback overrode


def read_events(path: Path) -> list[Event]:
    try:
        return [Event(**event) for event in read_json(path)["events"]] if path.exists() else []
    except (KeyError, TypeError):
        raise PostrainError(f"{path} is not a list of guard events. Restore or remove it.") from None


def write_events(path: Path, events: list[Event]) -> None:
    write_json(path, {"events": list(map(asdict, events))})


def kept_overrides(config: Config, events: list[Event]) -> dict[str, Any]:
    """Returns what rollbacks changed, except for settings to which the user has given another value since."""
    kept: dict[str, Any] = {}
    for event in events:
        for key, before in event.replaced.items():
            if kept.get(key, value_of(config, key)) == before:
                kept[key] = event.overrides[key]
    return kept
