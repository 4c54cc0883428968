"""Calls reward functions in processes of their own, and replaces one that hangs or dies.

A reward function may run the model's programs. A call that hangs or kills its process is then routine, and must cost
only that call. The libraries' pools do not guarantee that:

- `ProcessPoolExecutor` and loky cannot end one running call, and count the whole pool as broken when a worker dies.
- pebble ends a late worker, but leaves the programs that it started running. Like any pool on `multiprocessing`, it
  also forks a driver that has threads, or else runs the user's main script again in each worker.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from queue import LifoQueue
from typing import Any, NamedTuple

import psutil

from postrain import signals
from postrain.errors import PostrainError
from postrain.tasks import user_code
from postrain.tasks.scoring.arguments import Arguments, Signature
from postrain.tasks.scoring.worker import Outcome
from postrain.tasks.user_modules import Snapshot

_IMPORT_S = 600
_POLL_S = 0.1
_STDERR = 2


class Lost(NamedTuple):
    """Stands for the reply of a worker that hung or died. `late` says that it ran out of time."""

    reason: str
    late: bool


class Reply(NamedTuple):
    """The result of one call to a worker, and how long it took."""

    result: list[Outcome] | str | Lost  # text says why the call as a whole failed
    seconds: float


Call = Callable[[int, list[Arguments], int, float], Reply]  # function, its calls, their samples, the time limit


def _kill_process_tree(process: subprocess.Popen[bytes], owner: int) -> None:
    """Ends a worker and the programs that it started, also those in sessions of their own."""
    if os.getpid() != owner:  # an environment has forked the driver
        return
    children: list[psutil.Process] = []
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    process.wait()


class _Worker:
    """The driver's end of one process that runs `postrain.tasks.scoring.worker`."""

    def __init__(self, folder: Path) -> None:
        self._pipe, theirs = Pipe()
        with theirs, signals.shielding():
            self._process = subprocess.Popen(
                [sys.executable, "-m", "postrain.tasks.scoring.worker", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                cwd=folder,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _kill_process_tree, self._process, os.getpid())

    def request(self, message: Any, timeout: float, check_cancelled: Callable[[], None]) -> Any:
        """Sends a message and returns the reply. If none comes in time, ends the worker and returns `Lost`."""
        deadline = time.monotonic() + timeout
        self._limit_transfers(timeout + _POLL_S)
        try:
            self._pipe.send(message)
            while not self._pipe.poll(_POLL_S):
                # A process that the worker has forked keeps the pipe open.
                check_cancelled()
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise EOFError
            return self._pipe.recv()
        except (CancelledError, signals.StopRequested):
            self.end()
            raise
        except (EOFError, OSError):
            self.end()
            check_cancelled()
            if time.monotonic() >= deadline:
                return Lost(f"took more than {timeout:g} seconds", late=True)
            return Lost(f"ended its process, with status {self._process.wait()}", late=False)

    def _limit_transfers(self, seconds: float) -> None:
        """Makes the pipe raise when a frozen worker leaves a long message half sent, in either direction."""
        limit = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        with socket.fromfd(self._pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            end.setblocking(True)  # whatever the program's default for sockets is
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)


class Pool:
    """Up to `size` worker processes, each of which has imported the reward functions in `names`.

    The first starts at once, so that a file that does not import is refused early, and reports the functions'
    `signatures`. The others start when they are needed. All run the version of the user's files that the first one
    read.

        with pool.lease(stop) as call:
            reply = call(function_index, arguments, sample_count, timeout_s)
    """

    def __init__(self, names: list[str], size: int) -> None:
        self._names = names
        self._folder = Path.cwd()
        self._closed = False
        self._started = weakref.WeakSet[_Worker]()
        self._lock = threading.Lock()
        folders = {name: user_code.folder_of(name) for name in names if ".py:" in name}
        snapshots = {folder: Snapshot(folder) for folder in folders.values()}
        self._snapshots = [snapshots[folders[name]] if name in folders else None for name in names]
        self._idle = LifoQueue[_Worker | None]()
        for _ in range(size - 1):
            self._idle.put(None)
        first, self.signatures, self._snapshots = self._start(signals.raise_if_pending)
        self._idle.put(first)

    def _start(self, check_cancelled: Callable[[], None]) -> tuple[_Worker, list[Signature], list[Snapshot | None]]:
        with self._lock:
            if self._closed:
                raise CancelledError
            worker = _Worker(self._folder)
            self._started.add(worker)
        reply = worker.request((self._names, self._snapshots), _IMPORT_S, check_cancelled)
        if isinstance(reply, Lost):
            raise PostrainError(f"Importing reward.fn {reply.reason}. Run its file with python to see why.")
        if isinstance(reply, PostrainError):
            worker.end()
            raise reply
        signatures, snapshots = reply
        return worker, signatures, snapshots

    @contextmanager
    def lease(self, stop: threading.Event) -> Iterator[Call]:
        """Waits for an idle worker, and lends it for some calls. One that is lost is replaced at the next call.

        The calls raise `CancelledError` after `stop` or `close`, and `StopRequested` after a signal.
        """
        worker = self._idle.get()

        def check_cancelled() -> None:
            signals.raise_if_pending()
            if self._closed or stop.is_set():
                raise CancelledError

        def call(function: int, calls: list[Arguments], count: int, timeout: float) -> Reply:
            nonlocal worker
            check_cancelled()
            if worker is None or not worker.end.alive:
                worker = self._start(check_cancelled)[0]
            start = time.monotonic()
            result = worker.request((function, calls, count, timeout), timeout, check_cancelled)
            return Reply(result, time.monotonic() - start)

        try:
            yield call
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """Ends all workers, those in the middle of a call too."""
        with self._lock:
            self._closed = True
            for worker in self._started:
                worker.end()
