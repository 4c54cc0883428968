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
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from postrain import signals
from postrain.errors import PostrainError, suggest
from postrain.redaction import redacted
from postrain.tasks import user_code
from postrain.tasks.builtin_rewards import BUILT_IN

# A sample's numbers, of which "score" is its reward unless the function does not apply; or what went wrong.
Outcome = dict[str, float] | str
_ORPHAN_GRACE_S = 10


class Signature(NamedTuple):
    required: list[str]
    accepted: set[str] | None  # None for any name
    per_sample: bool  # verl's form; otherwise TRL's


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # text, arrays and tensors each raise their own
        return False


def _outcome(value: Any) -> Outcome:
    if value is None:
        return {}
    numbers = value if isinstance(value, Mapping) else {"score": value}
    if not is_number(numbers.get("score")):
        return f"returned {redacted(repr(value)):.60}, not a finite number"
    return {str(key): float(number) for key, number in numbers.items() if is_number(number)}


class _Function:
    def __init__(self, name: str) -> None:
        if name not in BUILT_IN and ".py:" not in name:
            raise PostrainError(f"reward.fn={name} is neither file.py:function nor built in. {suggest(name, BUILT_IN)}")
        self._name, self._call = name, BUILT_IN.get(name) or user_code.load(name, "reward.fn")
        parameters = inspect.signature(self._call).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else set(named)
        self.signature = Signature(
            [n for n, p in named.items() if p.default is p.empty], accepted, "solution_str" in named
        )

    def __call__(self, calls: list[dict[str, Any]], count: int, runner: asyncio.Runner) -> list[Outcome] | str:
        try:
            values: Any = [self._call(**arguments) for arguments in calls]
            if inspect.isawaitable(values[0]):
                values = runner.run(_all(values))
        except (Exception, SystemExit) as error:
            return f"raised {user_code.describe(error, self._name)}"
        if not self.signature.per_sample:
            values = values[0].tolist() if hasattr(values[0], "tolist") else values[0]
        if not isinstance(values, list | tuple) or len(values) != count:
            return f"must return a list of {count} numbers, not {redacted(repr(values)):.80}"
        return list(map(_outcome, values))


async def _all(awaitables: list[Any]) -> list[Any]:
    return await asyncio.gather(*awaitables)


def serve(driver: Connection) -> None:
    names, timeout = driver.recv()
    try:
        functions = list(map(_Function, names))
    except PostrainError as error:
        driver.send(error)
        return
    driver.send([tuple(function.signature) for function in functions])
    with asyncio.Runner() as runner, Path(os.devnull).open("w") as nowhere:
        while True:
            number, calls, count = driver.recv()
            # The driver ends a call that takes too long. If the driver is gone, this ends one that holds the GIL.
            faulthandler.dump_traceback_later(timeout + _ORPHAN_GRACE_S, file=nowhere, exit=True)
            driver.send(functions[number](calls, count, runner))
            faulthandler.cancel_dump_traceback_later()


def _end_with(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    signals.ignore()  # the driver decides when to stop
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os.killpg(os.getpid(), signal.SIGKILL)
