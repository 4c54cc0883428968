"""Shows how far a long phase has come, and the time left: in place on a terminal, and now and then in a log."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

FIRST_LINE_S = 30.0  # in a log, where each further line waits twice as long
_LONGEST_GAP_S = 300.0
_REFRESH_S = 1.0
_ERASE = "\r\x1b[K"
_BYTES = "GB"

Measure = Callable[[], tuple[float, float]]  # how much is done, and of how much

_terminal = threading.Lock()
_is_drawn = False


def duration(seconds: float) -> str:
    """Formats a time span as `3m07s` or `2h05m`."""
    minutes = round(seconds) // 60
    hours = round(seconds) // 3600
    return f"{hours}h{minutes % 60:02d}m" if hours else f"{minutes}m{round(seconds) % 60:02d}s"


def describe(label: str, done: float, total: float, unit: str, elapsed_s: float, left_s: float | None) -> str:
    """Returns a line of progress. Without a unit, it gives a percentage.

    >>> describe("Sampling", 64, 256, "episodes", 62, 186)
    'Sampling: 64 of 256 episodes, 1m02s, about 3m06s left'
    """
    digits = 1 if unit == _BYTES else 0
    amount = f"{done:.{digits}f} of {total:.{digits}f} {unit}" if unit else f"{done / (total or 1):.0%}"
    return f"{label}: {amount}, {duration(elapsed_s)}" + ("" if left_s is None else f", about {duration(left_s)} left")


def _write(text: str, stays: bool) -> None:
    global _is_drawn
    with suppress(OSError, ValueError):  # the stream may be closed
        sys.stderr.write((_ERASE if _is_drawn else "") + text + ("\n" if stays else ""))
        sys.stderr.flush()
    _is_drawn = bool(text) and not stays


@contextmanager
def line_cleared() -> Iterator[None]:
    """Takes the progress off the terminal, for other output. Its next refresh brings it back."""
    with _terminal:
        if _is_drawn:
            _write("", stays=False)
        yield


class _Display:
    def __init__(self, label: str, measure: Measure, unit: str, expected_s: float | None) -> None:
        self._label = label
        self._measure = measure
        self._unit = unit
        self._expected_s = expected_s
        self._began = time.monotonic()
        self._last_at_zero = self._began  # the time before that went into starting up, and says nothing of the pace
        self.ended = threading.Event()

    def _line(self) -> str:
        done, total = self._measure()
        now = time.monotonic()
        elapsed_s = now - self._began
        left_s = None
        if self._expected_s is not None and elapsed_s < self._expected_s:
            left_s = self._expected_s - elapsed_s
        elif 0 < done < total:
            left_s = (now - self._last_at_zero) * (total - done) / done
        if not done:
            self._last_at_zero = now
        return describe(self._label, done, total, self._unit, elapsed_s, left_s)

    def run(self) -> None:
        on_terminal = sys.stderr.isatty()
        gap_s = FIRST_LINE_S
        due = self._began + gap_s
        while not self.ended.wait(min(_REFRESH_S, FIRST_LINE_S)):
            line = self._line()
            with _terminal:
                if self.ended.is_set():
                    return
                if on_terminal:
                    _write(line[: shutil.get_terminal_size().columns - 1], stays=False)
                elif time.monotonic() >= due:
                    _write(line, stays=True)
                    gap_s = min(2 * gap_s, _LONGEST_GAP_S)
                    due = time.monotonic() + gap_s


@contextmanager
def progress(label: str, measure: Measure, unit: str = "", expected_s: float | None = None) -> Iterator[None]:
    """Shows a phase on stderr for the length of the block. A thread calls `measure` every second.

    The time left comes from the pace so far, or from `expected_s` while that has not passed.
    """
    display = _Display(label, measure, unit, expected_s)
    threading.Thread(target=display.run, daemon=True).start()
    try:
        yield
    finally:
        with line_cleared():
            display.ended.set()


def progress_in_bytes(label: str, measure: Measure) -> AbstractContextManager[None]:
    def in_gigabytes() -> tuple[float, float]:
        done, total = measure()
        return done / 1e9, total / 1e9

    return progress(label, in_gigabytes, _BYTES)


class Tally:
    """Counts how far a loop has come, for a `progress` in this process or another."""

    def __init__(self) -> None:
        self.done = 0
        self.total = 0

    def __call__(self) -> tuple[float, float]:
        return self.done, self.total

    def over[T](self, items: Sequence[T]) -> Iterator[T]:
        self.total = len(items)
        self.done = 0
        for item in items:
            yield item
            self.done += 1


LOADING = Tally()  # of the weights that this process's engine reads
