"""The driver's end of one worker."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from postrain import signals
from postrain.tasks.workers.messages import Lost

POLL_S = 0.1
_STDERR = 2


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


class WorkerProcess:
    """One process that runs `postrain.tasks.workers.worker`. `end` kills it."""

    def __init__(self, folder: Path) -> None:
        self.pipe, theirs = Pipe()
        with theirs, signals.shielding():
            self._process = subprocess.Popen(
                [sys.executable, "-m", "postrain.tasks.workers.worker", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                cwd=folder,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _kill_process_tree, self._process, os.getpid())

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def request(self, message: Any, timeout: float, check_cancelled: Callable[[], None]) -> Any:
        """Sends a message and returns the reply. If none comes in time, ends the worker and returns `Lost`."""
        deadline = time.monotonic() + timeout
        self.limit_transfers(timeout + POLL_S)
        try:
            self.pipe.send(message)
            while not self.pipe.poll(POLL_S):
                # A process that the worker has forked keeps the pipe open.
                check_cancelled()
                if time.monotonic() > deadline or self.has_exited:
                    raise EOFError
            return self.pipe.recv()
        except (CancelledError, signals.StopRequested):
            self.end()
            raise
        except (EOFError, OSError):
            self.end()
            check_cancelled()
            if time.monotonic() >= deadline:
                return Lost.after(timeout)
            return Lost(f"ended its process, with status {self._process.wait()}", late=False)

    def limit_transfers(self, seconds: float) -> None:
        """Makes the pipe raise when a frozen worker leaves a long message half sent, in either direction."""
        limit = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        with socket.fromfd(self.pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
            end.setblocking(True)  # whatever the program's default for sockets is
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
