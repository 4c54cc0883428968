"""Reads and writes the files in a run's folder, which docs/files.md describes."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.store.checkpoints import is_checkpoint
from postrain.support.files import draft_of, flush, locking, read_text, remove, remove_drafts, staged, writing
from postrain.support.redaction import redacted

EVAL_PENDING = "eval/pending"
_HEADER = "# The resolved config of a postrain run.\n"
_SAMPLE_KEYS = {"prompt_ids", "completion_ids", "reward"}
_STEP = re.compile(r"step_(\d+)(\.jsonl)?")


def _name(step: int) -> str:
    return f"step_{step:06d}"


def _by_step(folder: Path) -> dict[int, Path]:
    found = {int(match[1]): path for path in folder.glob("step_*") if (match := _STEP.fullmatch(path.name))}
    return dict(sorted(found.items()))


class RunFolder:
    """The paths in one run's folder, and the operations on its logs and checkpoints.

    Making one touches no file, so it also serves for reading a finished run:

        folder = RunFolder("runs/seed0")
        rewards = [line["reward/mean"] for line in folder.read_metrics() if "reward/mean" in line]
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.adapter = self.path / "adapter"
        self.reference = self.path / "kl_reference"
        self.logs = self.path / "logs"
        self.memory = self.path / "memory.json"
        self.events = self.path / "guard.json"
        self.wandb = self.path / "wandb"
        self.best = self.path / "best"
        self._eval = self.path / "eval"
        self._samples = self.path / "samples"
        self._checkpoints = self.path / "checkpoints"

    def is_run(self) -> bool:
        """Returns whether the folder has a config.yaml that postrain wrote."""
        return self.config.is_file() and read_text(self.config).startswith(_HEADER)

    def refuse_foreign(self) -> None:
        """Raises if the folder is not a run's, but has files that a run would overwrite."""
        if self.is_run():
            return
        for path in (self.config, self.metrics, self.adapter, self._samples):
            if path.exists() and not self.checkpoints():
                raise PostrainError(f"run.dir holds {path}, but is not the folder of a run. Choose another run.dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out of the folder. A folder that was made only for the lock is removed again."""
        self.refuse_foreign()
        made = [each for each in (self.path, *self.path.parents) if not each.exists()]
        file = self.path / ".lock"
        with ExitStack() as held:
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(locking(file, wait=False))
                except Timeout:
                    raise PostrainError(f"Another run is using {self.path}. Stop it, or change run.dir.") from None
            try:
                yield
            finally:
                with suppress(OSError):
                    if list(self.path.iterdir()) == [file]:
                        file.unlink()
                        for folder in made:
                            folder.rmdir()

    def checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoints' folders by step, oldest first."""
        return _by_step(self._checkpoints)

    def checkpoint(self, step: int) -> Path:
        """Returns the folder for this step's checkpoint, whether or not it exists."""
        return self._checkpoints / _name(step)

    def link_best(self, step: int | None) -> None:
        """Points the link `best` at a step's checkpoint, or removes the link."""
        with writing(self.best):
            if step is not None:
                draft = draft_of(self.best, "link")
                draft.unlink(missing_ok=True)
                draft.symlink_to(self.checkpoint(step).relative_to(self.path))
                draft.replace(self.best)
            elif self.best.is_symlink():
                self.best.unlink()

    def begin(self, config: Config, step: int) -> None:
        """Prepares the folder to continue after `step`. What was logged since is dropped, as those steps run again."""
        for folder in (self.path, self.adapter, self._samples, self._eval, self._checkpoints):
            remove_drafts(folder)
        self.set_aside("damaged", after=step)  # the run would have gone on from them, were they whole
        with staged(self.config) as draft:
            text = yaml.safe_dump(redacted(asdict(config)), sort_keys=False, allow_unicode=True)
            draft.write_text(_HEADER + text, "utf-8")
        write_lines(self.metrics, [line for line in self.read_metrics() if step and line["step"] <= step])
        for number, path in (*self.sample_files().items(), *self.eval_files().items()):
            if number > step:
                path.unlink()

    def set_aside(self, reason: str, after: int) -> list[Path]:
        """Renames the checkpoints after this step, so that no run resumes from them. Returns their new paths."""
        now = time.strftime("%Y-%m-%d_%H-%M-%S")
        later = [path for step, path in self.checkpoints().items() if step > after]
        return [path.rename(path.with_name(f"{reason}_{path.name}_{now}")) for path in later]

    def steps_set_aside(self, reason: str) -> list[int]:
        paths = self._checkpoints.glob(f"{reason}_step_*")
        return [int(match[1]) for path in paths if (match := _STEP.search(path.name))]

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the lines of metrics.jsonl, without a last one that a crash has torn."""
        if not self.metrics.exists():
            return []
        *whole, last = read_text(self.metrics).split("\n")
        if last.endswith("}"):  # or else it is torn
            whole.append(last)
        try:
            return [json.loads(line) for line in whole if line.strip()]
        except json.JSONDecodeError as error:
            raise PostrainError(f"{self.metrics} has a damaged line, {error.doc!r:.60}. Remove it.") from None

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends a step's line to metrics.jsonl, whole or not at all."""
        with writing(self.metrics):
            size = self.metrics.stat().st_size
            try:
                with self.metrics.open("a", encoding="utf-8") as file:
                    file.write(json.dumps({"step": step, **metrics}) + "\n")
                flush(self.metrics)
            except OSError:  # a full disk takes a part of the line
                os.truncate(self.metrics, size)
                raise

    def awaits_evaluation(self, step: int) -> bool:
        """Returns whether the run ended before the evaluation that this step was due."""
        return any(line["step"] == step and EVAL_PENDING in line for line in self.read_metrics())

    def log_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds an evaluation's metrics to the step's line, or gives the step a line if it has none."""
        lines = {line["step"]: line for line in self.read_metrics()}
        if line := {key: value for key, value in lines.get(step, {}).items() if key != EVAL_PENDING} | dict(metrics):
            write_lines(self.metrics, (lines | {step: {"step": step, **line}}).values())

    def log_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        write_lines(self._samples / f"{_name(step)}.jsonl", samples)

    def sample_files(self) -> dict[int, Path]:
        return _by_step(self._samples)

    def read_samples(self, step: int) -> list[dict[str, Any]]:
        return read_sample_file(self.sample_files()[step])

    def log_eval_samples(self, step: int, samples: Iterable[Mapping[str, Any]]) -> None:
        write_lines(self._eval / f"{_name(step)}.jsonl", samples)

    def eval_files(self) -> dict[int, Path]:
        return _by_step(self._eval)

    def abandoned(self, rollback: int) -> "RunFolder":
        """Returns the folder that keeps what this rollback undid. Rollbacks count from 1."""
        return RunFolder(self.path / "rollbacks" / str(rollback))

    def abandon_checkpoints(self, rollback: int, after: int) -> None:
        """Moves the checkpoints after a step to the rollback's folder. They are kept, as the guard may be wrong."""
        for step, path in reversed(self.checkpoints().items()):
            if step > after:
                remove(target := self.abandoned(rollback).path / path.name)  # from a rollback that was cut short
                path.rename(target)

    def archive(self, rollback: int) -> None:
        """Keeps the metrics and the last samples of what a rollback is about to undo."""
        archive = self.abandoned(rollback)
        *_, samples = self.sample_files().values()
        archive._samples.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.metrics, archive.metrics)
        shutil.copyfile(samples, archive._samples / samples.name)


def folder_of(config: Config) -> RunFolder:
    """Returns the folder that a config's run writes to: `run.dir`, or `run.dir/rehearsal`."""
    return RunFolder(Path(config.run.dir, *["rehearsal"] * config.run.rehearsal))


def past_best_link(path: Path) -> Path:
    """Returns the checkpoint that a run's link `best` names now, as the run may move it, or else the path itself."""
    path = path.expanduser().absolute()
    return path.parent / path.readlink() if path.name == "best" and path.is_symlink() else path


def run_and_checkpoint(path: Path) -> tuple[RunFolder, Path]:
    """Returns a run and a checkpoint, from the path of either. A run stands for its newest checkpoint."""
    folder = RunFolder(past_best_link(path))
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


def read_sample_file(path: Path) -> list[dict[str, Any]]:
    try:
        samples = list(map(json.loads, read_text(path).splitlines()))
    except ValueError:
        samples = [None]
    if not all(isinstance(each, dict) and each.keys() >= _SAMPLE_KEYS for each in samples):
        raise PostrainError(f"{path} is damaged. Remove it.")
    return samples


def write_lines(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
