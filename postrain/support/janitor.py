"""A process that cleans up after its owner, once that writes a line to its input or dies.

`python -m postrain.support.janitor descendants OWNER MARK` ends all that the owner has started.
`python -m postrain.support.janitor node OWNER FOLDER LINK PID ...` ends a Ray node's processes and removes its
folder. Left to themselves, Ray's agents spend a minute on reporting their daemon's death to its dead head.
"""

import os
import select
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_S = 1.0
_TERMINATE_S = 3.0
_END_THEMSELVES = ("postrain.support.janitor", "multiprocessing.resource_tracker")  # once they have cleaned up


def _while_needed(owner: int) -> Iterator[None]:
    """Yields every second, and a last time when the owner is done."""
    while os.getppid() == owner and not select.select([sys.stdin], [], [], _POLL_S)[0]:
        yield
    yield


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _is_leftover(process: psutil.Process) -> bool:
    try:
        command = " ".join(process.cmdline())
        return process.status() != psutil.STATUS_ZOMBIE and not any(name in command for name in _END_THEMSELVES)
    except psutil.Error:
        return False


def _oldest_first(pids: Iterable[int]) -> list[tuple[float, int, psutil.Process]]:
    """Returns those processes that still exist, each after the time of its start and its parent's id."""
    found = []
    for pid in sorted(pids):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            found.append((process.create_time(), process.ppid(), process))
    return sorted(found, key=lambda each: each[0])


def end_descendants(owner: int, mark: str) -> None:
    """Waits until the owner is done, and then ends every process that it has started, with SIGTERM and then SIGKILL.

    Orphans do not show whose they were. So it lists descendants as they appear, and looks for the variable `mark`.
    The list misses a `server &` whose shell is gone at once, and the variable does not show in a mere fork.
    """
    family = {psutil.Process(owner)}  # a Process is not fooled if its id is used again
    began = psutil.Process().create_time()  # an older child is the shell's, as the `tee` of `> >(tee log)`
    seen: set[int] = set()
    for _ in _while_needed(owner):
        new = (pids := set(psutil.pids())) - seen
        seen = pids
        if new:
            family = {process for process in family if process.is_running()}
        known = {process.pid for process in family}
        for created, parent, process in _oldest_first(new):
            if parent in known and created >= began:
                family.add(process)
                known.add(process.pid)
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(mark) == os.environ[mark]:
            family.add(process)
    leftovers = [process for process in family if process.pid != owner and _is_leftover(process)]
    for process in leftovers:
        with suppress(psutil.Error):
            process.terminate()
    give_up = time.monotonic() + _TERMINATE_S
    while any(map(_is_leftover, leftovers)) and time.monotonic() < give_up:
        time.sleep(0.02)
    _kill(leftovers)


def end_node(owner: int, folder: str, link: str, *pids: str) -> None:
    """Waits until the owner is done, and then kills the processes and removes the folder and the link.

    `link` is the short path to TMPDIR, or empty if none was made.
    """
    family = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            family.append(psutil.Process(int(pid)))
    for _ in _while_needed(owner):
        pass
    _kill(family)
    shutil.rmtree(folder, ignore_errors=True)
    if link:
        Path(link).unlink(missing_ok=True)


if __name__ == "__main__":
    task, owner, *details = sys.argv[1:]
    if task == "node":
        end_node(int(owner), *details)
    else:
        with suppress(psutil.NoSuchProcess):
            end_descendants(int(owner), *details)
