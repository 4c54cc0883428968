"""Decides which version of the adapter samples each step's batch.

With rollout.max_staleness = k, the samplers work through k batches while the trainer learns from the k before, and
then they sync. The schedule depends on the step numbers alone, so a run repeats whichever side is faster.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from postrain.algo.recipe import objective_of
from postrain.batch import Batch, Collector
from postrain.tracking.checkpoints import Progress


class Rollouts:
    """Batches that were sampled ahead are not saved. After a resume, the saved adapter samples their prompts again."""

    def __init__(self, collector: Collector, progress: Progress) -> None:
        self._collector, self._engines, self._config = collector, collector.engines, collector.config
        self._bound = self._config.rollout.max_staleness
        self._version, self._next_step, self._position = -1, progress.step + 1, progress.prompts_used
        self._ahead: deque[Future[Batch]] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._engines.share_cores(concurrent=self._bound > 0)

    def sync(self, version: int) -> None:
        """Leaves the samplers idle, with the trainer's adapter."""
        wait(self._ahead)
        if version != self._version:
            self._engines.sync(version)
            self._version = version

    def sync_is_due(self) -> bool:
        """If so, this first waits for the samplers."""
        if due := len(self._ahead) <= 1:
            wait(self._ahead)
        return due

    def take(self, step: int) -> Batch:
        if self._bound:
            while self._next_step <= min(self._version + 1 + self._bound, self._config.run.steps):
                self._ahead.append(self._thread.submit(self._collect, self._next_step))
                self._next_step += 1
        batch = self._ahead.popleft().result() if self._bound else self._collect(step)
        if not 0 <= batch.metrics["staleness"] <= self._bound:
            raise RuntimeError(f"The samples of step {step} are {batch.metrics['staleness']} versions old.")
        return batch

    def _collect(self, step: int) -> Batch:
        batch = self._collector.collect(step, self._position, objective_of(self._config).resample)
        self._position = batch.position
        return batch

    def close(self) -> None:
        """Drops what was sampled ahead."""
        self._engines.cancelled.set()
        self._thread.shutdown(cancel_futures=True)
        self._engines.cancelled.clear()
