"""The files of a run."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.files import read_text, staged
from postrain.tracking.checkpoints import is_checkpoint

_HEADER = "# The resolved config of a postrain run.\n"
_STEP = re.compile(r"step_(\d+)(\.jsonl)?")


def _name(step: int) -> str:
    return f"step_{step:06d}"


def _by_step(folder: Path) -> dict[int, Path]:
    found = {int(match[1]): path for path in folder.glob("step_*") if (match := _STEP.fullmatch(path.name))}
    return dict(sorted(found.items()))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.adapter, self.logs, self.memory = self.path / "adapter", self.path / "logs", self.path / "memory.json"
        self.events, self.wandb = self.path / "guard.json", self.path / "wandb"
        self._samples, self._checkpoints = self.path / "samples", self.path / "checkpoints"

    def is_run(self) -> bool:
        return self.config.is_file() and read_text(self.config).startswith(_HEADER)

    def refuse_foreign(self) -> None:
        """A run overwrites these files, so they must be a run's."""
        if self.is_run():
            return
        for path in (self.config, self.metrics, self.adapter, self._samples):
            if path.exists() and not self.checkpoints():
                raise PostrainError(f"run.dir holds {path}, but is not the folder of a run. Choose another run.dir.")

    def checkpoints(self) -> dict[int, Path]:
        return _by_step(self._checkpoints)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / _name(step)

    def begin(self, config: Config, step: int) -> None:
        """Continues after `step`, forgetting what was logged since: those steps will run again."""
        with staged(self.config) as draft:
            draft.write_text(_HEADER + yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True), "utf-8")
        kept = [line for line in self.read_metrics() if step and line["step"] <= step]
        _write_lines(self.metrics, kept)
        for number, path in _by_step(self._samples).items():
            if number > step:
                path.unlink()
        for unfinished in self._checkpoints.glob(".step_*"):
            shutil.rmtree(unfinished)

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        *whole, _torn = read_text(self.metrics).split("\n")
        try:
            return [json.loads(line) for line in whole if line.strip()]
        except json.JSONDecodeError as error:
            raise PostrainError(f"{self.metrics} has a damaged line, {error.doc!r:.60}. Remove it.") from None

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        _write_lines(self._samples / f"{_name(step)}.jsonl", samples)

    def sample_files(self) -> dict[int, Path]:
        return _by_step(self._samples)

    def abandoned(self, rollback: int) -> "RunFolder":
        return RunFolder(self.path / "rollbacks" / str(rollback))

    def abandon_checkpoints(self, rollback: int, after: int) -> None:
        """The guard may be wrong, so they are moved and not deleted."""
        for step, path in reversed(self.checkpoints().items()):
            if step > after:
                path.rename(self.abandoned(rollback).path / path.name)

    def archive(self, rollback: int) -> None:
        """Keeps the metrics and the last samples of what a rollback is about to undo."""
        archive, (*_, samples) = self.abandoned(rollback), self.sample_files().values()
        archive._samples.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.metrics, archive.metrics)
        shutil.copyfile(samples, archive._samples / samples.name)


def run_and_checkpoint(path: Path) -> tuple[RunFolder, Path]:
    """From a run's folder, which stands for its newest checkpoint, or from one of its checkpoints."""
    folder = RunFolder(path)
    if is_checkpoint(folder.path):
        if run := next((run for run in map(RunFolder, folder.path.parents[:3]) if run.is_run()), None):
            return run, folder.path
        raise PostrainError(f"{path} is not in the folder of its run, whose config.yaml is needed.")
    if not folder.is_run():
        arm = next((f" Name one arm of the sweep, such as {each}." for each in sorted(folder.path.glob("*=*"))), "")
        raise PostrainError(f"{path} is neither the folder of one run nor a checkpoint.{arm}")
    if not (checkpoints := folder.checkpoints()):
        raise PostrainError(f"{path} has no checkpoint yet.")
    return folder, checkpoints[max(checkpoints)]


def _write_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
