"""The process in which reward functions run. It imports little, so that it starts and is replaced quickly."""

import asyncio
import faulthandler
import inspect
import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from postrain import signals
from postrain.errors import PostrainError, suggest
from postrain.support.redaction import redacted
from postrain.tasks import user_code
from postrain.tasks.builtin_rewards.functions import BUILT_IN
from postrain.tasks.scoring.arguments import LOGGERS, Arguments, signature_of
from postrain.tasks.user_modules import Snapshot

# A sample's numbers and notes, of which "score" is its reward unless the function does not apply; or what went wrong.
Outcome = dict[str, float | str] | str
_ORPHAN_GRACE_S = 10


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # text, arrays and tensors each raise their own
        return False


def _outcome(value: Any, logged: dict[str, Any]) -> Outcome:
    returned = {} if value is None else value if isinstance(value, Mapping) else {"score": value}
    if value is not None and not is_number(returned.get("score")):
        return f"returned {redacted(repr(value)):.60}, not a finite number"
    items = {**logged, **returned}.items()
    return {
        str(key): float(item) if is_number(item) else redacted(str(item)) for key, item in items if item is not None
    }


class _Log:
    """Takes what one call hands to TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def of_sample(self, index: int) -> dict[str, Any]:
        logged = {name: values[index] for name, values in self._columns.items() if index < len(values)}
        logged |= {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return {"logged_score" if name == "score" else name: value for name, value in logged.items()}


class _Function:
    """One imported reward function. A call returns an outcome for each sample, or why it failed as a whole."""

    def __init__(self, name: str, snapshot: Snapshot | None) -> None:
        if name not in BUILT_IN and snapshot is None:
            raise PostrainError(f"reward.fn={name} is neither file.py:function nor built in. {suggest(name, BUILT_IN)}")
        self._name = name
        self._snapshot = snapshot
        self._call = BUILT_IN.get(name) or user_code.load(name, "reward.fn", snapshot)
        self.signature = signature_of(name, self._call, user_code.words_of(name, snapshot) if snapshot else set())

    def __call__(self, calls: list[Arguments], count: int, runner: asyncio.Runner) -> list[Outcome] | str:
        log = _Log()
        wanted = self.signature.extras & (self.signature.accepted or self.signature.extras)
        loggers = {name: getattr(log, name) for name in LOGGERS if name in wanted and self.signature.form == "trl"}
        if self._snapshot:
            self._snapshot.activate()
        try:
            values: Any = [self._call(**loggers | arguments) for arguments in calls]
            if inspect.isawaitable(values[0]):
                values = runner.run(_all(values))
        except (Exception, SystemExit) as error:
            return f"raised {user_code.describe(error, self._name)}"
        if self.signature.form != "verl":
            values = values[0].tolist() if hasattr(values[0], "tolist") else values[0]
        if not isinstance(values, list | tuple) or len(values) != count:
            return f"must return a list of {count} numbers, not {redacted(repr(values)):.80}"
        return [_outcome(value, log.of_sample(index)) for index, value in enumerate(values)]


async def _all(awaitables: list[Any]) -> list[Any]:
    return await asyncio.gather(*awaitables)


def serve(driver: Connection) -> None:
    """Imports the reward functions, reports their signatures, and then answers calls until the pipe closes.

    The first worker fills the snapshots from the user's files, and the driver gives those to every later one.
    """
    names, snapshots = driver.recv()
    try:
        functions = list(map(_Function, names, snapshots))
    except PostrainError as error:
        driver.send(error)
        return
    driver.send(([function.signature for function in functions], snapshots))
    with asyncio.Runner() as runner, Path(os.devnull).open("w") as nowhere:
        while True:
            number, calls, count, timeout = driver.recv()
            # The driver ends a call that takes too long. If the driver is gone, this ends one that holds the GIL.
            faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_S, file=nowhere, exit=True)
            driver.send(functions[number](calls, count, runner))
            faulthandler.cancel_dump_traceback_later()


def _exit_with_driver(driver: int) -> None:
    """Kills this process and its group once the driver has gone."""
    while os.getppid() == driver:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    signals.ignore()  # the driver decides when to stop
    threading.Thread(target=_exit_with_driver, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)
