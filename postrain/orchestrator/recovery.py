"""Replaces lost actors, but not for ever."""

from postrain import signals
from postrain.cluster.faults import ActorLost, given_up, trainer_name
from postrain.monitor.console import say
from postrain.orchestrator.checks.serving import check_policy
from postrain.orchestrator.job import Job
from postrain.orchestrator.startup import RunningEngines


class Recovery:
    """Counts a run's failures against `cluster.restarts`, and remembers which actors are still to be replaced.

    After a loss its user calls `record_failure`, then `replace_actors`, and `verify_logprobs` after the next sync.
    """

    def __init__(self, job: Job, running: RunningEngines) -> None:
        self._job = job
        self._running = running
        self._lost: set[str] = set()
        self._failures = 0
        self._furthest_step = job.start.progress.step
        self._has_unverified_actors = False

    def record_step(self, step: int) -> None:
        """Forgets the failures so far if the run has never come this far.

        Steps that are only redone do not count, or a fault that every attempt meets would never end the run.
        """
        if step > self._furthest_step:
            self._failures = 0
            self._furthest_step = step

    def record_failure(self, lost: ActorLost, with_trainer: bool) -> None:
        """Marks the lost actors for replacement, or raises if the run is to end instead."""
        limit = self._job.config.cluster.restarts
        self._failures += 1
        self._lost |= lost.names | ({trainer_name(0)} if with_trainer else set())
        if signals.pending():
            say(str(lost))
            raise signals.StopRequested
        if self._failures > limit:
            raise given_up(lost, limit)
        what = "Restarting the trainer from the last checkpoint" if with_trainer else "Replacing the sampler"
        say(f"{lost}\n{what} (try {self._failures} of {limit}).")

    def replace_actors(self) -> bool:
        """Builds new actors, without an adapter, in place of the marked ones. Returns whether there were any."""
        if not self._lost:
            return False
        self._running.replace(self._lost)
        self._running.audit(self._job, "after_restart")
        self._lost = set()
        self._has_unverified_actors = True
        return True

    def verify_logprobs(self) -> None:
        """Checks that the samplers give the trainer's logprobs, if any actor is new. They must hold its adapter."""
        if self._has_unverified_actors:
            check_policy(self._job, self._running.engines)
            self._has_unverified_actors = False
