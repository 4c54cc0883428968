"""Has the trainer save checkpoints: in the background while a run goes on, and at once when it ends."""

import time
from contextlib import suppress

from postrain.errors import PostrainError
from postrain.guard.actions import Guard
from postrain.orchestrator.best_checkpoint import best_step, require_metric
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.job import Job
from postrain.orchestrator.starting_point import StartingPoint
from postrain.orchestrator.startup import RunningEngines
from postrain.store.checkpoints import Progress, SaveRequest
from postrain.support.timing import Metrics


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
        self._config = start.config.checkpoint
        self._has_seen_metric = False

    def check_metric(self, metrics: Metrics) -> None:
        """Raises if `checkpoint.best` names no metric of this run. Later lines may lack it, as after a failure."""
        if not self._has_seen_metric:
            require_metric(self._config, metrics)
            self._has_seen_metric = self._config.best in metrics

    def is_best(self, step: int) -> bool:
        """Whether a step that has been logged is better than all that are saved, or are being saved."""
        coming = filter(None, [self._step_in_writing, step])
        return best_step(self._config, self._job.folder, list(coming)) == step

    def link_best(self) -> None:
        self._job.folder.link_best(best_step(self._config, self._job.folder))

    def begin(self, progress: Progress, prune: bool = True) -> None:
        """Starts saving a checkpoint, which the trainer writes in the background.

        With `prune`, the trainer then removes those beyond `checkpoint.keep` that no rollback could need. The best
        one stays until its link has been moved to a better one.
        """
        self.finish(wait=True)  # which checkpoints there are decides which are obsolete
        folder = self._job.folder
        obsolete = self._guard.obsolete_checkpoints(progress.step) if prune else []
        if (best := best_step(self._config, folder)) is not None:
            obsolete = [path for path in obsolete if path != folder.checkpoint(best)]
        began = time.perf_counter()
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
            self.link_best()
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
