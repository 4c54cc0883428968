"""Has the trainer save checkpoints: in the background while a run goes on, and at once when it ends."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from postrain import signals
from postrain.errors import PostrainError
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.job import Job
from postrain.orchestrator.startup import RunningEngines
from postrain.store.checkpoints import Progress, SaveRequest


class Checkpointer:
    """Made anew whenever the run starts from a checkpoint."""

    def __init__(self, job: Job, loaded: RunningEngines, deadline: Deadline) -> None:
        self._job = job
        self._loaded = loaded
        self._deadline = deadline
        self._saved_step = job.progress.step
        self._writing: int | None = None

    def begin(self, progress: Progress, obsolete: Sequence[Path]) -> None:
        """Starts saving a checkpoint, which the trainer writes in the background. A job with an end times its first."""
        self.finish(wait=True)
        began = time.perf_counter()
        folder = self._job.folder
        manifest = self._job.manifest(progress, self._loaded.fingerprint)
        self._loaded.engines.begin_save(
            SaveRequest(folder.checkpoint(progress.step), manifest, folder.adapter, [*obsolete])
        )
        self._writing = progress.step
        if self._deadline.needs_save_time:
            self.finish(wait=True)
            self._deadline.save_s = time.perf_counter() - began

    def finish(self, wait: bool) -> None:
        """Takes note of a save that has ended, and raises if it has failed."""
        step = self._writing
        if step is None:
            return
        self._writing = None
        if all(self._loaded.engines.on_trainers("finish_save", wait)):
            self._saved_step = step
            self.note_progress()
        else:
            self._writing = step

    def settle(self, progress: Progress) -> bool:
        """After a failure, waits for a save that has begun, and returns whether `progress` has still to be saved.

        Raises if that would be needed and the trainer cannot do it, since a rank is gone, stuck or amid an update.
        """
        if self._saved_step >= progress.step:
            return False
        self._loaded.engines.require_idle_trainers()
        with suppress(PostrainError):  # a save that has failed is tried once more
            self.finish(wait=True)
        if self._saved_step >= progress.step:
            return False
        self._loaded.engines.on_trainers("require_updates", progress.optimizer_steps)
        return True

    def note_progress(self) -> None:
        if not self._job.config.run.rehearsal:  # which starts afresh in every job
            signals.note_progress()
