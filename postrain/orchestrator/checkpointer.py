"""Has the trainer save checkpoints: in the background while a run goes on, and at once when it ends."""

import time
from contextlib import suppress

from postrain.errors import PostrainError
from postrain.guard.actions import Guard
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.job import Job
from postrain.orchestrator.starting_point import StartingPoint
from postrain.orchestrator.startup import RunningEngines
from postrain.store.checkpoints import Progress, SaveRequest


class Checkpointer:
    """Knows, for one attempt at a run, which step is saved and which is being written."""

    def __init__(
        self, job: Job, start: StartingPoint, running: RunningEngines, guard: Guard, deadline: Deadline
    ) -> None:
        self._job = job
        self._start = start
        self._trainers = running.engines.trainers
        self._fingerprint = running.fingerprint
        self._guard = guard
        self._deadline = deadline
        self._saved_step = start.progress.step
        self._step_in_writing: int | None = None

    def begin(self, progress: Progress, prune: bool = True) -> None:
        """Starts saving a checkpoint, which the trainer writes in the background.

        With `prune`, the trainer then removes those beyond `checkpoint.keep` that no rollback could need.
        """
        self.finish(wait=True)  # which checkpoints there are decides which are obsolete
        obsolete = self._guard.obsolete_checkpoints(progress.step) if prune else []
        began = time.perf_counter()
        folder = self._job.folder
        manifest = self._job.manifest(self._start, progress, self._fingerprint)
        self._trainers.begin_save(SaveRequest(folder.checkpoint(progress.step), manifest, folder.adapter, obsolete))
        self._step_in_writing = progress.step
        if self._deadline.needs_save_time:  # a job with a time limit waits for its first save, to time it
            self.finish(wait=True)
            self._deadline.save_s = time.perf_counter() - began

    def finish(self, wait: bool) -> None:
        """Takes note of a save that has ended, and raises if it has failed."""
        step = self._step_in_writing
        if step is None:
            return
        self._step_in_writing = None
        if self._trainers.finish_save(wait):
            self._saved_step = step
            self._job.note_progress()
        else:
            self._step_in_writing = step

    def save_after_failure(self, progress: Progress, prune: bool) -> None:
        """Returns once `progress` is saved. Raises if a trainer rank is gone, stuck or amid an update, and so can't."""
        if self._saved_step >= progress.step:
            return
        self._trainers.require_idle()
        with suppress(PostrainError):  # a save that has failed is tried once more
            self.finish(wait=True)
        if self._saved_step >= progress.step:
            return
        self._trainers.require_updates(progress.optimizer_steps)
        self.begin(progress, prune)
        self.finish(wait=True)
