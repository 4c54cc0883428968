"""Replaces lost actors, but not for ever."""

from postrain import signals
from postrain.cluster.faults import ActorLost, given_up
from postrain.monitor.console import say
from postrain.orchestrator.checks.serving import check_policy
from postrain.orchestrator.job import Job
from postrain.orchestrator.startup import RunningEngines
from postrain.signals import StopRequested


class Recovery:
    def __init__(self, job: Job, loaded: RunningEngines) -> None:
        self._job = job
        self._loaded = loaded
        self._down: set[str] = set()
        self._failures = 0
        self._furthest = job.progress.step
        self._unproven = False

    def reached(self, step: int) -> None:
        """Steps that are only redone do not count, or a fault that every attempt meets would never end the run."""
        if step > self._furthest:
            self._failures = 0
            self._furthest = step

    def note(self, lost: ActorLost, with_trainer: bool) -> None:
        limit = self._job.config.cluster.restarts
        self._failures += 1
        self._down |= lost.names | ({self._loaded.engines.trainers[0].name} if with_trainer else set())
        if signals.pending():
            say(str(lost))
            raise StopRequested
        if self._failures > limit:
            raise given_up(lost, limit)
        what = "Restarting the trainer from the last checkpoint" if with_trainer else "Replacing the sampler"
        say(f"{lost}\n{what} (try {self._failures} of {limit}).")

    def mend(self) -> bool:
        """Whether there was anything to replace."""
        if not self._down:
            return False
        self._loaded.replace(self._down)
        self._down = set()
        self._unproven = True
        return True

    def prove(self) -> None:
        """Call it once the samplers have the trainer's adapter."""
        if self._unproven:
            check_policy(self._job, self._loaded.engines)
            self._unproven = False
