"""Calls reward functions in processes of their own, and replaces one that hangs or dies."""

import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from queue import LifoQueue
from typing import Any

from postrain import signals
from postrain.errors import PostrainError
from postrain.tasks.reward_worker import Outcome, Signature

_IMPORT_S, _POLL_S, _STDERR = 600, 0.5, 2


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with the programs that it started
    process.wait()


class _Worker:
    def __init__(self, names: list[str], timeout: float) -> None:
        self._pipe, theirs = Pipe()
        with theirs, signals.shielding():
            command = [sys.executable, "-m", "postrain.tasks.reward_worker", str(theirs.fileno()), str(os.getpid())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=_STDERR, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.end = weakref.finalize(self, _end, self._process)
        reply = self.ask((names, timeout), _IMPORT_S)
        if isinstance(reply, str | PostrainError):
            self.end()
            raise PostrainError(f"Importing reward.fn {reply}." if isinstance(reply, str) else reply)
        self.signatures = [Signature(*fields) for fields in reply]

    def ask(self, message: Any, timeout: float) -> Any:
        """The reply, or what went wrong."""
        late, deadline = f"took more than {timeout:g} seconds", time.monotonic() + timeout
        watchdog = threading.Timer(timeout, self.end)  # a frozen worker also blocks the sending of a long message
        watchdog.daemon = True
        watchdog.start()
        try:
            self._pipe.send(message)
            while not self._pipe.poll(_POLL_S):
                if time.monotonic() > deadline:
                    raise EOFError
                if signals.pending():
                    self.end()
                    raise CancelledError
            return self._pipe.recv()
        except (EOFError, OSError):
            self.end()
            return late if time.monotonic() >= deadline else f"ended its process, with status {self._process.wait()}"
        finally:
            watchdog.cancel()
            watchdog.join()


class Pool:
    """A process starts when it is first needed, and ends with the pool."""

    def __init__(self, names: list[str], size: int, timeout: float) -> None:
        self._names, self._timeout, self._idle = names, timeout, LifoQueue[_Worker | None]()
        for _ in range(size):
            self._idle.put(None)
        with self._worker() as worker:
            self.signatures = worker.signatures

    @contextmanager
    def _worker(self) -> Iterator[_Worker]:
        worker = self._idle.get()
        try:
            if worker is None or not worker.end.alive:
                worker = _Worker(self._names, self._timeout)
            yield worker
        finally:
            self._idle.put(worker)

    def call(self, function: int, calls: list[dict[str, Any]], count: int) -> list[Outcome] | str:
        if signals.pending():
            raise CancelledError
        with self._worker() as worker:
            return worker.ask((function, calls, count), self._timeout)
