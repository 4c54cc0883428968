"""Reads what the report shows from a run's folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.store.checkpoints import Manifest, peek_manifest
from postrain.store.events import Event, read_events
from postrain.store.run_folder import RunFolder
from postrain.support.files import read_json

Lines = list[dict[str, Any]]
_SAMPLES = 3


@dataclass(frozen=True)
class Arm:
    """What the report shows of one run. A sweep has an arm for each combination of its values."""

    name: str
    metrics: Lines
    abandoned: list[Lines]  # the steps that each rollback undid
    events: list[Event]
    memory: dict[str, Any]  # by process, from the last audit
    best: Lines
    worst: Lines
    manifest: Manifest | None  # of the newest checkpoint

    def last(self, key: str) -> float | None:
        """Returns a metric's newest value, or None if no step has it."""
        return next((line[key] for line in reversed(self.metrics) if key in line), None)


def _last_samples(folder: RunFolder) -> Lines:
    samples = folder.read_samples(max(steps)) if (steps := folder.sample_files()) else []
    return sorted((each for each in samples if each["reward"] is not None), key=lambda each: each["reward"])


def _newest_manifest(folder: RunFolder) -> Manifest | None:
    for checkpoint in reversed(folder.checkpoints().values()):
        with suppress(PostrainError):  # the page is also of use for a run with a damaged one
            return peek_manifest(checkpoint)
    return None


def _read(folder: RunFolder) -> Arm:
    events = read_events(folder.events)
    samples = _last_samples(folder)
    targets = [event.rolled_back_to for event in events if event.rolled_back_to is not None]
    audits = read_json(folder.memory) if folder.memory.exists() else {}
    return Arm(
        name=folder.path.name,
        metrics=folder.read_metrics(),
        abandoned=[
            [line for line in folder.abandoned(number).read_metrics() if line["step"] >= target]
            for number, target in enumerate(targets, 1)
        ],
        events=events,
        memory=audits.get("after_first_step") or audits.get("after_load") or {},
        best=samples[::-1][:_SAMPLES],
        worst=samples[:_SAMPLES],
        manifest=_newest_manifest(folder),
    )


def read_arms(path: Path) -> list[Arm]:
    """Reads the run at `path`, or else the runs directly under it."""
    folders = [RunFolder(path)] if RunFolder(path).is_run() else map(RunFolder, sorted(path.glob("*/")))
    if not (arms := [_read(folder) for folder in folders if folder.is_run()]):
        raise PostrainError(f"{path} is not the folder of a run or a sweep.")
    return arms
