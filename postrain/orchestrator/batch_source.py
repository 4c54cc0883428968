"""Decides which version of the adapter samples each step's batch, and samples again if a sampler is lost.

With rollout.max_staleness = k, the samplers work through k batches while the trainer learns from the k before, and
then they sync. The schedule depends on the step numbers alone, so a run repeats whichever side is faster.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from postrain import signals
from postrain.algo.recipe import objective_of
from postrain.cluster.faults import ActorLost, is_trainer
from postrain.orchestrator.batch import Batch, Collector, Metrics, timed
from postrain.orchestrator.recovery import Recovery
from postrain.signals import StopRequested
from postrain.store.checkpoints import Progress


class Rollouts:
    """Batches that were sampled ahead are not saved. After a resume or a loss, their prompts are sampled again.

    Once the run is told to stop, each method raises `StopRequested`.
    """

    def __init__(self, collector: Collector, recovery: Recovery, progress: Progress) -> None:
        self._collector = collector
        self._engines = collector.engines
        self._config = collector.config
        self._recovery = recovery
        self._progress = progress
        self._bound = self._config.rollout.max_staleness
        self._ahead: deque[Future[Batch]] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._version: int | None = None  # that the samplers hold
        self._loss: ActorLost | None = None

    def surviving[T](self, action: Callable[[], T]) -> T:
        """Repeats an action that needs the samplers, with new ones for those that are lost."""
        while True:
            if signals.pending():
                raise StopRequested
            try:
                if self._mend() or self._version is None:
                    self._begin()
                return action()
            except ActorLost as loss:
                if any(map(is_trainer, loss.names)):
                    raise
                self._drop_ahead()
                self._loss = loss

    def _mend(self) -> bool:
        if loss := self._loss:
            self._loss = None
            self._recovery.note(loss, with_trainer=False)
        return self._recovery.mend()

    def _begin(self) -> None:
        self._version = None
        self._next_step = self._progress.step + 1
        self._position = self._progress.prompts_used
        self._engines.share_cores(concurrent=self._bound > 0)
        self._engines.hand_to_samplers()
        self._sync()
        self._recovery.prove()

    def take(self) -> Batch:
        """The next step's batch. The trainer then has the memory of any shared GPUs."""
        return self.surviving(self._take)

    def _take(self) -> Batch:
        step = self._progress.step + 1
        if self._bound:
            assert self._version is not None
            while self._next_step <= min(self._version + 1 + self._bound, self._config.run.steps):
                self._ahead.append(self._thread.submit(self._collect, self._next_step))
                self._next_step += 1
        batch = self._ahead.popleft().result() if self._bound else self._collect(step)
        if not 0 <= batch.metrics["staleness"] <= self._bound:
            raise RuntimeError(f"The samples of step {step} are {batch.metrics['staleness']} versions old.")
        if signals.pending():
            raise StopRequested
        self._engines.hand_to_trainers()
        return batch

    def _collect(self, step: int) -> Batch:
        batch = self._collector.collect(step, self._position, objective_of(self._config).resample)
        self._position = batch.position
        return batch

    def advance(self, progress: Progress, times: Metrics) -> None:
        """After an update. It syncs if that is due."""

        def sync_if_due() -> None:
            with timed(times, "wait"):
                if due := len(self._ahead) <= 1:
                    self._await_samplers()
            with timed(times, "sync"):
                self._engines.hand_to_samplers()
                if due:
                    self._sync()

        self._progress = progress
        self.surviving(sync_if_due)

    def evaluate(self) -> Metrics:
        def with_the_newest() -> Metrics:
            self._sync()
            return self._collector.evaluate()

        return self.surviving(with_the_newest) if self._collector.task.prompts.held_out else {}

    def _await_samplers(self) -> None:
        for batch in self._ahead:
            batch.result()

    def _sync(self) -> None:
        """Leaves the samplers idle, with the trainer's adapter."""
        self._await_samplers()
        if self._version != self._progress.step:
            self._engines.sync(self._progress.step)
            self._version = self._progress.step

    def _drop_ahead(self) -> None:
        self._engines.dropping.set()
        wait([batch for batch in reversed(self._ahead) if not batch.cancel()])
        self._engines.dropping.clear()
        self._ahead.clear()

    def close(self) -> None:
        self._engines.dropping.set()
        self._thread.shutdown(cancel_futures=True)
        self._engines.dropping.clear()
