"""Reads what the report shows from a run's folder."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.report.samples import Selection, select_samples
from postrain.store.checkpoints import Manifest, peek_manifest
from postrain.store.events import Event, read_events
from postrain.store.run_folder import RunFolder
from postrain.support.files import read_json

Lines = list[dict[str, Any]]


@dataclass(frozen=True)
class Arm:
    """What the report shows of one run. A sweep has an arm for each combination of its values."""

    name: str
    metrics: Lines
    abandoned: list[Lines]  # the steps that each rollback undid
    events: list[Event]
    memory: dict[str, Any]  # by process, from the last audit
    selection: Selection
    manifest: Manifest | None  # of the newest checkpoint

    def last(self, key: str) -> float | None:
        """Returns a metric's newest value, or None if no step has it."""
        return next((line[key] for line in reversed(self.metrics) if key in line), None)


def _newest_manifest(folder: RunFolder) -> Manifest | None:
    for checkpoint in reversed(folder.checkpoints().values()):
        with suppress(PostrainError):  # the page is also of use for a run with a damaged one
            return peek_manifest(checkpoint)
    return None


def _read(folder: RunFolder, selection: Selection) -> Arm:
    events = read_events(folder.events)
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
        selection=selection,
        manifest=_newest_manifest(folder),
    )


def read_arms(path: Path, steps: Collection[int] = ()) -> list[Arm]:
    """Reads the run at `path`, or else the runs directly under it. `steps` choose the samples."""
    folders = [RunFolder(path)] if RunFolder(path).is_run() else map(RunFolder, sorted(path.glob("*/")))
    if not (runs := [folder for folder in folders if folder.is_run()]):
        raise PostrainError(f"{path} is not the folder of a run or a sweep.")
    return [_read(run, select_samples(run, steps, len(runs))) for run in runs]
