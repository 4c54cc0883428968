"""The process in which rewards or tools run. It imports little, so that it starts and is replaced quickly."""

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
from postrain.tasks.workers.messages import Callee, Job, Lost, Setup

_ORPHAN_GRACE_S = 10
_TICK_S = 0.1
_STALL_S = 2.0


def serve(driver: Connection) -> None:
    """Imports the functions, replies, and then answers calls until the pipe closes."""
    setup, is_multiplexed, describes = driver.recv()
    try:
        functions = list(map(setup.load, setup.names, setup.snapshots))
        descriptions = [function.describe() for function in functions] if describes else []
    except PostrainError as error:
        driver.send(error)
        return
    driver.send((descriptions, setup.snapshots))
    with asyncio.Runner() as runner, Path(os.devnull).open("w") as nowhere:
        if is_multiplexed:
            runner.run(_ManyCalls(driver, setup, functions, nowhere).serve())
        while True:
            job = driver.recv()
            _exit_if_stuck(job.timeout_s, nowhere)
            driver.send(functions[job.function].call(job.arguments, runner))
            faulthandler.cancel_dump_traceback_later()


def _exit_if_stuck(timeout_s: float, nowhere: TextIO) -> None:
    """The driver ends a call that takes too long. If the driver is gone, this ends one that holds the GIL."""
    faulthandler.dump_traceback_later(timeout_s + _ORPHAN_GRACE_S, file=nowhere, exit=True)


class _ManyCalls:
    """Runs calls side by side. It is the other end of `multiplexed.MultiplexedWorker`."""

    def __init__(self, driver: Connection, setup: Setup, functions: list[Callee], nowhere: TextIO) -> None:
        self._driver = driver
        self._setup = setup
        self._functions = functions
        self._nowhere = nowhere
        self._running: dict[int, asyncio.Task[None]] = {}
        self._timeout_s = 0.0

    async def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, args=(asyncio.get_running_loop(),), daemon=True).start()
        has_warned = False
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK_S)
            if (held_s := time.monotonic() - before) > _STALL_S and len(self._running) > 1 and not has_warned:
                has_warned = True
                stall = (
                    f"Warning: a call of {self._setup.key} kept {len(self._running)} calls waiting for {held_s:.0f} s."
                )
                print(stall, self._setup.stall_advice, file=sys.stderr, flush=True)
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
        call = asyncio.create_task(self._functions[job.function].call_beside_others(job.arguments))
        waited = 0.0
        try:
            # Time is counted in ticks, so that a call is not late for the time that others have held the loop.
            while not call.done() and waited < job.timeout_s:
                await asyncio.wait([call], timeout=_TICK_S)
                waited += _TICK_S
            result = call.result() if call.done() else Lost.after(job.timeout_s)
        except Exception as error:  # from a result that cannot even be looked at
            result = Lost(f"returned a value that raises {type(error).__name__}", late=False)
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
