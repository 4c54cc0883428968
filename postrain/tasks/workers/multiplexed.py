"""Has one worker run many calls at the same time."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from postrain.tasks.workers.messages import Job
from postrain.tasks.workers.process import POLL_S, WorkerProcess

_LEAST_SILENCE_S = 1.0  # several of the worker's signs of life


class MultiplexedWorker:
    """Any number of threads may each have a call under way. The worker itself cancels one that is late."""

    def __init__(self, process: WorkerProcess) -> None:
        self.process = process
        self._tickets = itertools.count()
        self._results: dict[int, Future[Any]] = {}
        self._sending = threading.Lock()
        self._last_heard = time.monotonic()
        threading.Thread(target=_listen, args=(process.pipe, weakref.ref(self)), daemon=True).start()

    def call(self, job: Job, check_cancelled: Callable[[], None]) -> Any:
        """Returns the call's result, or None if the worker has died or is blocked. Any of its calls may be to blame."""
        ticket = next(self._tickets)
        result = self._results[ticket] = Future[Any]()
        sent = time.monotonic()
        try:
            self.process.limit_transfers(max(job.timeout_s, _LEAST_SILENCE_S))
            self._send(ticket, job)
            while not wait([result], POLL_S).done:
                check_cancelled()
                silence_s = time.monotonic() - max(sent, self._last_heard)
                if silence_s > max(job.timeout_s, _LEAST_SILENCE_S) or self.process.has_exited:
                    raise EOFError
            return result.result()
        except (EOFError, OSError):
            self.process.end()
            return None
        finally:
            del self._results[ticket]
            if not result.done():
                with suppress(OSError):
                    self._send(ticket, None)

    def _send(self, ticket: int, job: Job | None) -> None:
        with self._sending:
            self.process.pipe.send((ticket, job))

    def hear(self, message: tuple[int, Any] | None) -> None:
        """Takes a result, or None as a sign of life."""
        self._last_heard = time.monotonic()
        if message and (result := self._results.get(message[0])):
            result.set_result(message[1])


def _listen(pipe: Connection, worker: weakref.ref[MultiplexedWorker]) -> None:
    """Hands on a worker's messages. This thread must not keep it alive, as its process ends when it is collected."""
    with suppress(EOFError, OSError):
        while pipe.poll(None):
            message = pipe.recv()
            if listener := worker():
                listener.hear(message)
            del listener
