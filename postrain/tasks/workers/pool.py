"""Calls rewards or tools in processes of their own, and replaces one that hangs or dies.

Such a function may run the model's programs. A call that hangs or kills its process is then routine, and must cost
only that call. The libraries' pools do not guarantee that:

- `ProcessPoolExecutor` and loky cannot end one running call, and count the whole pool as broken when a worker dies.
- pebble ends a late worker, but leaves the programs that it started running. Like any pool on `multiprocessing`, it
  also forks a driver that has threads, or else runs the user's main script again in each worker.
"""

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any, NamedTuple

from postrain import signals
from postrain.errors import PostrainError
from postrain.tasks.workers.messages import Job, Lost, Setup, Start
from postrain.tasks.workers.multiplexed import MultiplexedWorker
from postrain.tasks.workers.process import WorkerProcess

_IMPORT_S = 600


class Reply(NamedTuple):
    """What a call to a worker has returned, or `Lost`, and how long it took."""

    result: Any
    seconds: float


Call = Callable[[Job], Reply]


class Pool:
    """Worker processes, each of which has imported the functions of `setup`.

    Up to `size` take one call at a time, and each "place" of `call_shared` has one that takes many. The first worker
    starts at once, so that a file that does not import is refused early, and reports the functions' `descriptions`.
    The others start when they are needed, or at `start_ahead`. All run the version of the user's files that the first
    one read.

        with pool.lease(stop) as call:
            reply = call(Job(function_index, arguments, timeout_s))

    A call raises `CancelledError` after its `stop` or after `close`, and `StopRequested` after a signal.
    """

    def __init__(self, setup: Setup, size: int, first_place: Hashable = None) -> None:
        self._setup = setup
        self._folder = Path.cwd()
        self._closed = False
        self._started = weakref.WeakSet[WorkerProcess]()
        self._lock = threading.Lock()
        self._shared: dict[Hashable, MultiplexedWorker] = {}
        self._starting: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        start = Start(setup, is_multiplexed=first_place is not None, describes=True)
        first, (self.descriptions, snapshots) = self._start(start, signals.raise_if_pending)
        self._setup = replace(setup, snapshots=snapshots)
        self._idle = LifoQueue[WorkerProcess | None]()
        for _ in range(size - 1):
            self._idle.put(None)
        self._idle.put(None if start.is_multiplexed else first)
        if start.is_multiplexed:
            self._shared[first_place] = MultiplexedWorker(first)

    def _start(self, start: Start, check_cancelled: Callable[[], None]) -> tuple[WorkerProcess, Any]:
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = WorkerProcess(self._folder)
            self._started.add(worker)
        reply = worker.request(start, _IMPORT_S, check_cancelled)
        if isinstance(reply, Lost):
            raise PostrainError(f"Importing {self._setup.key} {reply.reason}. Run its file with python to see why.")
        if isinstance(reply, PostrainError):
            worker.end()
            raise reply
        return worker, reply

    def _another(self, is_multiplexed: bool, check_cancelled: Callable[[], None]) -> WorkerProcess:
        return self._start(Start(self._setup, is_multiplexed, describes=False), check_cancelled)[0]

    def start_ahead(self, count: int) -> None:
        """Has `count` of the `size` workers import in the background, so that the first calls need not wait."""
        for worker in [self._idle.get() for _ in range(count)]:
            if worker:
                self._idle.put(worker)
            else:
                threading.Thread(target=self._add_idle_worker, daemon=True).start()

    def _add_idle_worker(self) -> None:
        """Starts a worker. If that fails, a call that needs it tries again, and reports the error."""
        worker = None
        try:
            with suppress(PostrainError, OSError, CancelledError, signals.StopRequested):
                worker = self._another(False, partial(self._check_cancelled, threading.Event()))
        finally:
            self._idle.put(worker)

    def _check_cancelled(self, stop: threading.Event) -> None:
        signals.raise_if_pending()
        if self._closed or stop.is_set():
            raise CancelledError

    @contextmanager
    def lease(self, stop: threading.Event) -> Iterator[Call]:
        """Waits for an idle worker, and lends it for some calls. One that is lost is replaced at the next call."""
        worker = self._idle.get()
        check_cancelled = partial(self._check_cancelled, stop)

        def call(job: Job) -> Reply:
            nonlocal worker
            check_cancelled()
            if worker is None or not worker.end.alive:
                worker = self._another(False, check_cancelled)
            start = time.monotonic()
            result = worker.request(job, job.timeout_s, check_cancelled)
            return Reply(result, time.monotonic() - start)

        try:
            yield call
        finally:
            self._idle.put(worker)

    def call_shared(self, place: Hashable, stop: threading.Event, job: Job) -> Reply:
        """Makes a call at once, on the worker that has the other calls for this place under way too.

        If that worker dies or is blocked, each of its calls is made again on a leased one. Only the culprit fails then.
        """
        check_cancelled = partial(self._check_cancelled, stop)
        with self._starting[place]:
            check_cancelled()
            worker = self._shared.get(place)
            if worker is None or not worker.process.end.alive:
                worker = self._shared[place] = MultiplexedWorker(self._another(True, check_cancelled))
        start = time.monotonic()
        if (result := worker.call(job, check_cancelled)) is not None:
            return Reply(result, time.monotonic() - start)
        with self.lease(stop) as call_alone:
            return call_alone(job)

    def close(self) -> None:
        """Ends all workers, those in the middle of a call too."""
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.end()
