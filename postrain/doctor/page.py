"""The doctor's page. Each line is printed and saved as it becomes known, so that a killed doctor leaves one too."""

import os
import textwrap
import traceback
from contextlib import suppress
from pathlib import Path

from postrain.errors import PostrainError
from postrain.monitor.console import printable, say
from postrain.orchestrator.checks.stages import Stage
from postrain.support.files import writing

_LABEL_WIDTH = 11
_STAGE_WIDTH = 17
_LOG_LINES = 20
_LOG_BYTES = 1 << 16  # that are read for those lines
_LINE_CHARACTERS = 300
_FRAMES = 4


def _reason(error: BaseException) -> str:
    if isinstance(error, PostrainError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    places = (f"  at {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
    return "\n".join([f"{type(error).__name__}: {error}", *places])


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    lines = [line for line in text.splitlines() if line.strip()][-_LOG_LINES:]
    return "\n".join(printable(line)[:_LINE_CHARACTERS] for line in lines)  # cut first, a secret would not be known


class Page:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "page.txt"
        self._waiting = list(Stage)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self.path.write_text("")

    def add(self, text: str = "") -> None:
        say(text)
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:  # a full disk may be the very fault
            print(printable(text), file=file)

    def add_row(self, label: str, text: str, width: int = _LABEL_WIDTH) -> None:
        self.add(label.ljust(width) + text.replace("\n", "\n" + " " * width))

    def _add_outcome(self, outcome: str, stage: Stage, text: str) -> None:
        self._waiting.remove(stage)
        self.add_row(outcome.ljust(_LABEL_WIDTH) + stage.value, text, _LABEL_WIDTH + _STAGE_WIDTH)

    def passed(self, stage: Stage, finding: str) -> None:
        self._add_outcome("passed", stage, finding)

    def skipped(self, stage: Stage, reason: str) -> None:
        self._add_outcome("skipped", stage, reason)

    def failed(self, error: BaseException, log: Path | None) -> Stage:
        """Ends the page with the fault of the stage that was running, and returns that stage."""
        stage = self._waiting[0]
        self._add_outcome("FAILED", stage, _reason(error))
        if self._waiting:
            self.add_row("not run", ", ".join(each.value for each in self._waiting))
        if log:
            self.add(f"\nThe end of {log}:\n{textwrap.indent(_tail(log), '  ')}")
        self.add(
            f"\nIf the message above does not solve it, send us this page, which is saved as {self.path}\n"
            "Tokens, keys and passwords are hidden in it. It does show paths and addresses."
        )
        return stage
