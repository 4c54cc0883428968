"""Decides whether a phase of a step can end, and the step be saved, before the scheduler ends the job."""

import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from postrain.errors import PostrainError
from postrain.signals import DEADLINE_VARIABLE, StopRequested

_PHASES = {"step": "a step", "train": "an update", "eval": "an evaluation"}
_REMEMBERED = 3  # times of each phase
_MARGIN = 1.25  # completions grow as a run goes on
_LEAVING_S = 30  # to stop the engines and requeue the job


class OutOfTime(StopRequested):
    """The job would end before the next phase and a save."""


def _job_end() -> float:
    text = os.environ.get(DEADLINE_VARIABLE)
    if not text:
        return math.inf
    if not text.isdecimal():
        raise PostrainError(f"{DEADLINE_VARIABLE}={text} must be the job's end in seconds since 1970, as `date +%s`.")
    return int(text)


class Deadline:
    """The job's end, and the recent times of each phase. Without an end, everything fits."""

    def __init__(self) -> None:
        self._end = _job_end()
        self._times: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._earlier: dict[str, float] = {}
        self.save_s: float | None = None
        self.missed: str | None = None  # what did not fit, in words

    @property
    def needs_save_time(self) -> bool:
        return self._end < math.inf and self.save_s is None

    def recall(self, lines: Iterable[Mapping[str, float]]) -> None:
        """Takes the times of earlier jobs from the run's metrics, for the phases that this job has not timed yet.

        A job that gives up before its first step ends the run, so the quickest of the last times counts here.
        """
        history = list(lines)
        for phase in _PHASES:
            times = [line[key] for line in history if (key := f"time/{phase}") in line]
            self._earlier[phase] = min(times[-_REMEMBERED:], default=0.0)

    def record(self, metrics: Mapping[str, float]) -> None:
        for phase in _PHASES:
            if (seconds := metrics.get(f"time/{phase}")) is not None:
                self._times[phase].append(seconds)

    def require_time(self, phase: str) -> None:
        """Raises `OutOfTime` if the phase and a save do not fit, and from then on for every phase."""
        # Until a save has been timed, it counts as long as an update.
        saving = self._expected("train") if self.save_s is None else _MARGIN * self.save_s
        needed = self._expected(phase) + saving + _LEAVING_S
        left = max(0.0, self._end - time.time())
        if needed > left and not self.missed:
            self.missed = f"The job ends in {left:.0f} s, and {_PHASES[phase]} with its save needs {needed:.0f} s."
        if self.missed:
            raise OutOfTime(self.missed)

    def _expected(self, phase: str) -> float:
        return _MARGIN * max(self._times[phase]) if self._times[phase] else self._earlier.get(phase, 0.0)
