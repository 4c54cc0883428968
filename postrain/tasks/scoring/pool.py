"""Calls reward functions in processes of their own, and replaces one that hangs or dies.

A reward function may run the model's programs. A call that hangs or kills its process is then routine, and must cost
only that call. The libraries' pools do not guarantee that:

- `ProcessPoolExecutor` and loky cannot end one running call, and count the whole pool as broken when a worker dies.
- pebble ends a late worker, but leaves the programs that it started running. Like any pool on `multiprocessing`, it
  also forks a driver that has threads, or else runs the user's main script again in each worker.
"""

import itertools
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import NamedTuple

from postrain import signals
from postrain.config import JudgeConfig, RewardConfig, listed
from postrain.errors import PostrainError
from postrain.tasks import user_code
from postrain.tasks.builtin_rewards.judge import JUDGE
from postrain.tasks.scoring.arguments import Signature
from postrain.tasks.scoring.function import Setup
from postrain.tasks.scoring.multiplexed import MultiplexedWorker
from postrain.tasks.scoring.worker_process import Job, Lost, Result, WorkerProcess
from postrain.tasks.user_modules import Snapshot

_IMPORT_S = 600


class Reply(NamedTuple):
    """The result of one call to a worker, and how long it took."""

    result: Result
    seconds: float


Call = Callable[[Job], Reply]


class Pool:
    """Worker processes, each of which has imported the reward functions.

    The first starts at once, so that a file that does not import is refused early, and reports the functions'
    `signatures`. The others start when they are needed. All run the version of the user's files that the first one
    read. There are up to `reward.workers` that take one call at a time, and as many for each async function's calls.

        with pool.lease(stop) as call:
            reply = call(Job(function_index, arguments, sample_count, timeout_s))
    """

    def __init__(self, config: RewardConfig, judge: JudgeConfig) -> None:
        names = listed(config.fn)
        self._size = config.workers
        self._folder = Path.cwd()
        self._closed = False
        self._started = weakref.WeakSet[WorkerProcess]()
        self._lock = threading.Lock()
        folders = {name: user_code.folder_of(name) for name in names if ".py:" in name}
        by_folder = {folder: Snapshot(folder) for folder in folders.values()}
        snapshots = [by_folder[folders[name]] if name in folders else None for name in names]
        self._setup = Setup(names, snapshots, judge, config.timeout_s)
        self._multiplexed: dict[tuple[int, int], MultiplexedWorker] = {}  # by function, and place among its workers
        self._starting: dict[tuple[int, int], threading.Lock] = defaultdict(threading.Lock)
        self._turns = [itertools.count() for _ in names]
        self._idle = LifoQueue[WorkerProcess | None]()
        for _ in range(self._size - 1):
            self._idle.put(None)
        first, self.signatures, filled = self._start(signals.raise_if_pending)
        self._setup = self._setup._replace(snapshots=filled)
        self._idle.put(first)

    def _start(
        self, check_cancelled: Callable[[], None], multiplexed: bool = False
    ) -> tuple[WorkerProcess, list[Signature], list[Snapshot | None]]:
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = WorkerProcess(self._folder)
            self._started.add(worker)
        reply = worker.request((self._setup, multiplexed), _IMPORT_S, check_cancelled)
        if isinstance(reply, Lost):
            raise PostrainError(f"Importing reward.fn {reply.reason}. Run its file with python to see why.")
        if isinstance(reply, PostrainError):
            worker.end()
            raise reply
        signatures, snapshots = reply
        return worker, signatures, snapshots

    def _check_cancelled(self, stop: threading.Event) -> None:
        signals.raise_if_pending()
        if self._closed or stop.is_set():
            raise CancelledError

    @contextmanager
    def lease(self, stop: threading.Event) -> Iterator[Call]:
        """Waits for an idle worker, and lends it for some calls. One that is lost is replaced at the next call.

        The calls raise `CancelledError` after `stop` or `close`, and `StopRequested` after a signal.
        """
        worker = self._idle.get()
        check_cancelled = partial(self._check_cancelled, stop)

        def call(job: Job) -> Reply:
            nonlocal worker
            check_cancelled()
            if worker is None or not worker.end.alive:
                worker = self._start(check_cancelled)[0]
            start = time.monotonic()
            result = worker.request(job, job.timeout_s, check_cancelled)
            return Reply(result, time.monotonic() - start)

        try:
            yield call
        finally:
            self._idle.put(worker)

    @contextmanager
    def share(self, function: int, stop: threading.Event) -> Iterator[Call]:
        """Does what `lease` does for an async function, at once, with a worker that has other calls under way too.

        If that worker dies or is blocked, each of its calls is made again on a leased one. Only the culprit fails then.
        """
        workers = 1 if self._setup.names[function] == JUDGE else self._size  # its requests back off together
        place = function, next(self._turns[function]) % workers
        check_cancelled = partial(self._check_cancelled, stop)

        def call(job: Job) -> Reply:
            with self._starting[place]:
                check_cancelled()
                worker = self._multiplexed.get(place)
                if worker is None or not worker.process.end.alive:
                    worker = self._multiplexed[place] = MultiplexedWorker(self._start(check_cancelled, True)[0])
            start = time.monotonic()
            if (result := worker.call(job, check_cancelled)) is not None:
                return Reply(result, time.monotonic() - start)
            with self.lease(stop) as call_alone:
                return call_alone(job)

        yield call

    def close(self) -> None:
        """Ends all workers, those in the middle of a call too."""
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.end()
