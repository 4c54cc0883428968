"""What a run prints: a line per step, in place of the engines' logs."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from statistics import fmean

from postrain.errors import PostrainError, with_notes
from postrain.signals import CTRL_C_STATUS, Interrupted
from postrain.support.progress import duration, line_cleared
from postrain.support.redaction import redacted

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
SET_REWARD = re.compile(r"eval/(?!rewards/)([^/]+)/reward")  # the metric of one held-out set
_COLUMNS = (
    ("reward", "reward/mean", "6.3f"),
    ("entropy", "entropy", "5.2f"),
    ("grad", "grad_norm", "8.2e"),
    ("mismatch", "mismatch/abs", "6.4f"),
    ("kl", "kl", "6.4f"),
    ("teacher kl", "teacher/kl", "6.4f"),
    ("tokens", "length/mean", "6.1f"),
)


def printable(text: str) -> str:
    """Returns the text with secrets hidden and control characters escaped.

    Messages quote users' and models' text, which must not reach the terminal as escape sequences.
    """
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], redacted(text).encode(errors="backslashreplace").decode())


def say(text: str) -> None:
    """Prints a message for the user. It works in any encoding, and does not raise if the output is closed."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with line_cleared(), suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run must still save
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def reported() -> Iterator[None]:
    """Ends the program with a message, and no traceback, on a fault that the user can mend."""
    try:
        yield
    except (PostrainError, OSError) as error:
        sys.exit(printable(f"Error: {with_notes(error)}"))
    except KeyboardInterrupt as stop:
        with suppress(OSError):
            os.write(2, f"{printable(with_notes(stop) or 'Interrupted.')}\n".encode())
        sys.exit(stop.status if isinstance(stop, Interrupted) else CTRL_C_STATUS)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # its reader is gone, for which Python would replace the exit status with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def figure(value: float, spec: str) -> str:
    """Formats a number, but not with hundreds of digits."""
    return format(value, spec if abs(value) < 1e6 else ".2e")


class StepLines:
    """Prints a line for each step: the main metrics, and the time left at the pace of the last ten steps."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._recent: deque[float] = deque(maxlen=10)

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        parts = [f"step {step:{len(str(self._last_step))}d}/{self._last_step}"]
        if "loss" in metrics and "staleness" not in metrics:  # the loss of sampled tokens says nothing of progress
            parts.append(f"loss {figure(metrics['loss'], '6.4f')}")
        parts += [f"{label} {figure(metrics[key], spec)}" for label, key, spec in _COLUMNS if key in metrics]
        if "time/step" in metrics:
            self._recent.append(metrics["time/step"] + metrics.get("time/eval", 0))
            parts += [
                f"{metrics['time/step']:5.1f}s",
                f"{duration(fmean(self._recent) * (self._last_step - step))} left",
            ]
        if "eval/loss" in metrics:
            parts.append(f"held-out loss {figure(metrics['eval/loss'], '.4f')}")
        if "eval/reward" in metrics:
            parts.append(f"held-out {figure(metrics['eval/reward'], '.3f')}")
        sets = {match[1]: value for key, value in metrics.items() if (match := SET_REWARD.fullmatch(key))}
        if len(sets) > 1:
            parts.append(f"({', '.join(f'{name} {figure(value, ".3f")}' for name, value in sets.items())})")
        say("  ".join(parts))
