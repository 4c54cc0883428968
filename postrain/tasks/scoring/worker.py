"""The process in which reward functions run. It imports little, so that it starts and is replaced quickly."""

import asyncio
import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, TextIO

from postrain import signals
from postrain.errors import PostrainError
from postrain.tasks.scoring.function import Function
from postrain.tasks.scoring.worker_process import Job, Lost

_ORPHAN_GRACE_S = 10
_TICK_S = 0.1


def serve(driver: Connection) -> None:
    """Imports the reward functions, reports their signatures, and then answers calls until the pipe closes."""
    setup, is_multiplexed = driver.recv()
    try:
        functions = [Function(*pair, setup) for pair in zip(setup.names, setup.snapshots, strict=True)]
    except PostrainError as error:
        driver.send(error)
        return
    driver.send(([function.signature for function in functions], setup.snapshots))
    with asyncio.Runner() as runner, Path(os.devnull).open("w") as nowhere:
        if is_multiplexed:
            runner.run(_ManyCalls(driver, functions, nowhere).serve())
        while True:
            job = driver.recv()
            _exit_if_stuck(job.timeout_s, nowhere)
            driver.send(functions[job.function].call(job.calls, job.samples, runner))
            faulthandler.cancel_dump_traceback_later()


def _exit_if_stuck(timeout_s: float, nowhere: TextIO) -> None:
    """The driver ends a call that takes too long. If the driver is gone, this ends one that holds the GIL."""
    faulthandler.dump_traceback_later(timeout_s + _ORPHAN_GRACE_S, file=nowhere, exit=True)


class _ManyCalls:
    """Runs the calls of an async function side by side. It is the other end of `multiplexed.MultiplexedWorker`."""

    def __init__(self, driver: Connection, functions: list[Function], nowhere: TextIO) -> None:
        self._driver = driver
        self._functions = functions
        self._nowhere = nowhere
        self._running: dict[int, asyncio.Task[None]] = {}
        self._timeout_s = 0.0

    async def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, args=(asyncio.get_running_loop(),), daemon=True).start()
        while True:
            await asyncio.sleep(_TICK_S)
            if self._running:
                self._driver.send(None)  # a sign that no call blocks the event loop
                _exit_if_stuck(self._timeout_s, self._nowhere)
            else:
                faulthandler.cancel_dump_traceback_later()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                loop.call_soon_threadsafe(self._take, *self._driver.recv())
        _kill_own_group()

    def _take(self, ticket: int, job: Job | None) -> None:
        """Starts a call, or without a job cancels it."""
        if job:
            self._timeout_s = job.timeout_s
            _exit_if_stuck(job.timeout_s, self._nowhere)
            self._running[ticket] = asyncio.create_task(self._answer(ticket, job))
            self._running[ticket].add_done_callback(lambda _: self._running.pop(ticket))
        elif ticket in self._running:
            self._running[ticket].cancel()

    async def _answer(self, ticket: int, job: Job) -> None:
        call = asyncio.create_task(self._functions[job.function].call_beside_others(job.calls, job.samples))
        waited = 0.0
        try:
            # Time is counted in ticks, so that a call is not late for the time that others have held the loop.
            while not call.done() and waited < job.timeout_s:
                await asyncio.wait([call], timeout=_TICK_S)
                waited += _TICK_S
            result = call.result() if call.done() else Lost.after(job.timeout_s)
        except Exception as error:  # from a result that cannot even be looked at
            result = f"returned a value that raises {type(error).__name__}"
        finally:
            call.cancel()
        self._driver.send((ticket, result))


def _kill_own_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _exit_with_driver(driver: int) -> None:
    """Kills this process and its group once the driver has gone."""
    while os.getppid() == driver:
        time.sleep(0.5)
    _kill_own_group()


if __name__ == "__main__":
    signals.ignore()  # the driver decides when to stop
    threading.Thread(target=_exit_with_driver, args=(int(sys.argv[2]),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    _kill_own_group()
