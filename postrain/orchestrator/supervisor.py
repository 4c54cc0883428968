"""Runs a job's loop to its end: again after a rollback or a lost trainer, and with a save before any early end."""

import itertools
from contextlib import closing
from functools import cache, partial

from postrain import signals
from postrain.cluster.faults import ActorLost
from postrain.config import as_overrides
from postrain.errors import PolicyDiverged, PostrainError, first_line
from postrain.monitor.console import say
from postrain.monitor.wandb_log import WandbLog
from postrain.orchestrator.deadline import Deadline, OutOfTime
from postrain.orchestrator.ending import go_back_before, last_words
from postrain.orchestrator.job import Job
from postrain.orchestrator.loop import Finished, Loop, Rollback, Services
from postrain.orchestrator.recovery import Recovery
from postrain.orchestrator.run_log import RunLog
from postrain.orchestrator.startup import RunningEngines


class Supervisor:
    """Makes a new `Loop` for each attempt at a job, from the run folder's newest checkpoint.

    A lost sampler needs no new attempt, as it holds no state. `BatchSource` replaces it within the step.
    """

    def __init__(self, job: Job, running: RunningEngines, wandb: WandbLog, deadline: Deadline, in_sweep: bool) -> None:
        self._job = job
        self._trainers = running.engines.trainers
        self._in_sweep = in_sweep
        self._recovery = Recovery(job, running)
        self._services = Services(
            running,
            self._recovery,
            deadline,
            RunLog(job.folder, wandb, job.config.run.steps),
            audit_once=cache(partial(running.audit, job, "after_first_step")),
        )
        self._start = job.start  # of the latest attempt
        self._unsaved: Loop | None = None  # the attempt whose finished steps the trainer holds, and the run stands by

    def run(self) -> None:
        """Trains the job. Whatever ends it early, its finished steps are saved first if the trainer still can."""
        with signals.caught(defer=True):
            try:
                self._attempt_until_finished()
            except Exception as cause:
                self._end_early(cause)
                raise

    def _attempt_until_finished(self) -> None:
        rollback: Rollback | None = None  # until the run's adapter folder has been taken back too
        for attempt in itertools.count():
            try:
                if attempt:
                    self._recovery.replace_actors()
                    self._start = self._job.next_start(self._start)
                loop = self._new_loop()
                if rollback:
                    self._trainers.write_adapter(self._job.folder.adapter)
                    rollback = None
                self._unsaved = loop
                with closing(loop.source):
                    outcome = loop.run()
            except ActorLost as lost:
                self._save_finished_steps()  # the ranks may be alive, though they are to be replaced
                self._recovery.record_failure(lost, with_trainer=True)
                continue
            if isinstance(outcome, Finished):
                return
            rollback = outcome
            self._unsaved = None
            say(f"Rolling back to step {rollback.event.rolled_back_to} with {as_overrides(rollback.event.overrides)}")
            self._job.note_progress()  # the run folder has the guard's change

    def _new_loop(self) -> Loop:
        """Brings the trainer and the run folder to the starting point."""
        start = self._start
        if start.resume:
            say(f"Resuming from {start.resume.folder}")
        start.load_into(self._trainers, self._job.objective)
        self._job.folder.begin(start.config, start.progress.step)
        return Loop(self._job, start, self._services)

    def _save_finished_steps(self, prune: bool = True) -> PostrainError | None:
        """Saves the steps since the last checkpoint, or returns why the trainer could not."""
        loop = self._unsaved
        self._unsaved = None
        try:
            if loop:
                loop.checkpointer.save_after_failure(loop.progress, prune)
        except PostrainError as failure:
            return failure
        return None

    def _end_early(self, cause: Exception) -> None:
        """Saves, and notes on `cause` what is kept and how to go on. Raises if the run ends for another reason."""
        step = self._unsaved.progress.step if self._unsaved else None
        failure = self._save_finished_steps(prune=not isinstance(cause, PolicyDiverged))
        end: BaseException = cause
        if isinstance(cause, signals.StopRequested):
            if failure:
                end = failure
            elif isinstance(cause, OutOfTime) and not signals.pending():
                end = signals.out_of_time(str(cause))
        elif failure and str(failure) != str(cause):
            end.add_note(f"Step {step} could not be saved: {first_line(failure)}")
        went_back = isinstance(cause, PolicyDiverged) and go_back_before(cause, self._job, self._start, self._trainers)
        if words := last_words(self._job, cause, went_back, self._in_sweep):
            end.add_note(words)
        if end is not cause:
            raise end from None
