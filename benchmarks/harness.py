"""What the benchmarks share: engines to call, commands to run, and their memory."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from postrain.cluster.engines import Engines
from postrain.hydra_config import load_config
from postrain.orchestrator.job import Job
from postrain.session import Session

NO_CHECKS = ("checks.serving=false", "checks.longest_step=false", "checks.audit=false")
_POLL_S = 0.1
_NOTABLE_RISE = 1.005


@contextmanager
def engines_for(*overrides: str) -> Iterator[tuple[Job, Engines]]:
    with tempfile.TemporaryDirectory() as scratch, Session() as session:
        job = Job(load_config([*overrides, *NO_CHECKS, f"run.dir={scratch}"]))
        yield job, session.load(job).engines


def _total(processes: list[psutil.Process], exact: bool) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss if exact else process.memory_info().rss
    return total


def watched(module: str, *arguments: object) -> tuple[str, float]:
    """What `python -m module` printed, and the peak in GB of the summed PSS of all its processes.

    Reading PSS is slow enough to disturb the timing, so it is read only when the summed RSS is at a new high.
    """
    with tempfile.TemporaryFile("w+") as log:
        child = psutil.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=log, stderr=log)
        highest = peak = 0
        while child.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                family = [child, *child.children(recursive=True)]
                if (resident := _total(family, exact=False)) > highest * _NOTABLE_RISE:
                    highest = resident
                    peak = max(peak, _total(family, exact=True))
                child.wait(_POLL_S)
        log.seek(0)
        output = log.read()
    if child.returncode:
        sys.exit(output)
    return output, peak / 1e9


def baseline(name: str, dtype: str, repeats: int, experiment: str = "quickstart") -> tuple[dict[str, Any], float]:
    output, peak = watched("benchmarks.baselines", name, dtype, repeats, experiment)
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"'))), peak
