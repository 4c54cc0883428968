"""Submits launch/slurm.sh to the cluster of slurm_cluster.sh, and watches its jobs."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE_S = 900
DAEMONS = ("munged", "slurmctld", "slurmscriptd", "slurmd")


@dataclass(frozen=True)
class Cluster:
    folder: Path
    init: psutil.Process  # the first process of its namespaces

    def run(self, *command, cwd=None, **environment):
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--uts", "--pid", "--mount"]
        environment = os.environ | {"SLURM_CONF": self.folder / "slurm.conf"} | environment
        result = subprocess.run(
            [*enter, "env", f"--chdir={cwd or self.folder}", *command], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def submit(self, folder, options, arguments, **environment):
        """The job runs in `folder`, with this checkout's postrain."""
        command = ["sbatch", "--parsable", "--output=job.log", *options, ROOT / "launch/slurm.sh", *arguments]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        number = self.run(*command, cwd=folder, PATH=path, PYTHONPATH=ROOT, **environment).strip()
        return Job(self, number, folder)

    def processes_of_jobs(self):
        found = []
        for process in self.init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE and process.name() not in DAEMONS:
                    found.append(process.cmdline())
        return found

    def connections_without_a_route(self):
        """How often a process has tried an address other than loopback."""
        names, values = (line.split() for line in Path(f"/proc/{self.init.pid}/net/snmp").read_text().splitlines()[:2])
        return int(values[names.index("OutNoRoutes")])


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    number: str
    folder: Path

    @property
    def log(self):
        path = self.folder / "job.log"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.cluster.run("scontrol", "show", "job", self.number))[1]

    def has_ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def wait_until(self, condition):
        give_up = time.monotonic() + PATIENCE_S
        while True:
            ended = self.has_ended()
            if condition():
                return
            assert not ended, self.log
            assert time.monotonic() < give_up, self.log
            time.sleep(1)

    def outcome(self):
        """Its last state, and how often it was requeued."""
        self.wait_until(self.has_ended)
        print(f"\nJob {self.number}:\n{self.log}")
        return self.field("JobState"), int(self.field("Restarts"))

    def set_time_limit(self, minutes):
        self.cluster.run("scontrol", "update", f"JobId={self.number}", f"TimeLimit={minutes}")


@contextmanager
def running_cluster(folder):
    command = ["bash", Path(__file__).with_suffix(".sh"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "ready\n"
        (init,) = psutil.Process(script.pid).children()
        yield Cluster(folder, init)
