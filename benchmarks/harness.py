"""What the benchmarks share: engines to call, commands to run, and their memory."""

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from postrain.cluster.engines import Engines
from postrain.hydra_config import load_config
from postrain.orchestrator.job import Job
from postrain.session import Session

NO_CHECKS = ("checks.serving=false", "checks.longest_step=false", "checks.audit=false")
_POLL_S = 0.1
_POLLS_PER_SEARCH = 10  # for new processes
_NOTABLE_CHANGE = 0.01


@contextmanager
def engines_for(*overrides: str) -> Iterator[tuple[Job, Engines]]:
    with tempfile.TemporaryDirectory() as scratch, Session() as session:
        job = Job(load_config([*overrides, *NO_CHECKS, f"run.dir={scratch}"]))
        yield job, session.load(job).engines


def _pss_of_mapped_files(process: psutil.Process) -> int:
    summary = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:File|Shmem): +(\d+)", summary, re.MULTILINE)))


class _Memory:
    """Follows the summed PSS of a process and its descendants, without taking time from them.

    The kernel works out a PSS page by page. So private memory is read from its counters, and the share of mapped files
    is worked out again only when more or less of them is mapped.
    """

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._family = [root]
        self._polls = 0
        self._mapped = 0
        self._share_of_mapped = 0
        self.peak = 0

    def poll(self) -> None:
        if self._polls % _POLLS_PER_SEARCH == 0:
            self._family = [self._root, *self._root.children(recursive=True)]
        self._polls += 1
        sizes = self._of_each(psutil.Process.memory_info)
        mapped = sum(each.shared for each in sizes)
        if abs(mapped - self._mapped) > _NOTABLE_CHANGE * mapped:
            self._mapped = mapped
            self._share_of_mapped = sum(self._of_each(_pss_of_mapped_files))
        self.peak = max(self.peak, self._share_of_mapped + sum(each.rss - each.shared for each in sizes))

    def _of_each(self, read: Callable[[psutil.Process], Any]) -> list[Any]:
        sizes = []
        for process in self._family:
            with suppress(psutil.Error, OSError):  # it has ended
                sizes.append(read(process))
        return sizes


def watched(module: str, *arguments: object) -> tuple[str, float]:
    """What `python -m module` printed, and the peak in GB of the summed PSS of all its processes."""
    with tempfile.TemporaryFile("w+") as log:
        child = psutil.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=log, stderr=log)
        memory = _Memory(child)
        while child.poll() is None:
            with suppress(psutil.Error):
                memory.poll()
            time.sleep(_POLL_S)
        log.seek(0)
        output = log.read()
    if child.returncode:
        sys.exit(output)
    return output, memory.peak / 1e9


def baseline(name: str, dtype: str, repeats: int, experiment: str = "quickstart") -> tuple[dict[str, Any], float]:
    output, peak = watched("benchmarks.baselines", name, dtype, repeats, experiment)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"'))), peak
