"""Gives the loop its batches, and the samplers the adapter. A sampler that is lost meanwhile is replaced.

By default a batch is sampled with the newest adapter, when the loop asks for it. With rollout.max_staleness = k, the
samplers work through k batches while the trainer learns from the k before, and then they sync. That schedule depends
on the step numbers alone, so a run repeats whichever side is faster.
With rollout.carry_over, the groups that a batch leaves under way are paused until the next one is sampled.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from postrain import signals
from postrain.algo.recipe import objective_of
from postrain.cluster.engines import Engines
from postrain.cluster.faults import ActorLost, is_trainer
from postrain.orchestrator.advantages import compute_advantages
from postrain.orchestrator.collector import Batch, Collector, Evaluation
from postrain.orchestrator.episode_pool import SamplingAbandoned
from postrain.orchestrator.job import Job
from postrain.orchestrator.recovery import Recovery
from postrain.orchestrator.starting_point import StartingPoint
from postrain.samples import Sample
from postrain.store.checkpoints import Progress
from postrain.support.timing import Metrics, timed


class BatchSource:
    """The loop calls `next_batch` and `samples` before each update, and `use_adapter` after it.

    What was sampled ahead or carried over is not saved. After a resume or a loss, its prompts are sampled again.
    Once the run is told to stop, each method raises `StopRequested`.
    """

    def __init__(self, job: Job, start: StartingPoint, engines: Engines, recovery: Recovery) -> None:
        self._job = job
        self._config = start.config
        self._engines = engines
        self._recovery = recovery
        self._collector = Collector(start.config, job.task, engines.samplers.replicas, self._check_stop)
        self._max_staleness = start.config.rollout.max_staleness
        self._progress = start.progress  # the trainer's
        self._samplers_version: int | None = None  # None until they have been given an adapter
        self._position = start.progress.prompts_used  # in the stream of prompts, after the batches sampled ahead
        self._carried = start.progress.carried_prompts  # the places before it that those batches have left over
        self._ahead: deque[Future[Batch]] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._dropping_ahead = threading.Event()

    def next_batch(self) -> Batch:
        """Returns the next step's batch, sampled and scored. The trainer then has the memory of any shared GPUs."""
        return self.with_ready_samplers(self._next_batch)

    def samples(self, batch: Batch, step: int) -> tuple[list[list[Sample]], Metrics]:
        """Returns the trainer's samples by group, with their advantages, and the metrics of computing those."""
        return compute_advantages(batch.groups, step, self._config, self._engines.trainers, self._job.objective)

    def use_adapter(self, progress: Progress, times: Metrics) -> None:
        """Gives the samplers their memory back after an update, and the new adapter unless they are still ahead."""

        def sync_if_due() -> None:
            due = len(self._ahead) <= 1
            with timed(times, "wait"):
                if due:
                    self._await_samplers()
            with timed(times, "sync"):
                self._engines.hand_to_samplers()
                if due:
                    self._sync()

        self._progress = progress
        self.with_ready_samplers(sync_if_due)

    def evaluate(self) -> Evaluation:
        """Evaluates the newest adapter."""

        def sync_and_evaluate() -> Evaluation:
            self._sync()
            return self._collector.evaluate(self._progress.step)

        return self.with_ready_samplers(sync_and_evaluate)

    def with_ready_samplers[T](self, action: Callable[[], T]) -> T:
        """Runs an action that needs the samplers, and again with new ones if some are lost. A lost trainer raises.

        Samplers that have no adapter yet, at the start of an attempt or after their replacement, first get it.
        """
        while True:
            signals.raise_if_pending()
            try:
                if self._recovery.replace_actors() or self._samplers_version is None:
                    self._start_sampling()
                return action()
            except ActorLost as lost:
                if any(map(is_trainer, lost.names)):
                    raise
                self._drop_ahead()
                self._recovery.record_failure(lost, with_trainer=False)

    def close(self) -> None:
        self._dropping_ahead.set()
        self._thread.shutdown(cancel_futures=True)
        self._collector.drop_carried()

    def _start_sampling(self) -> None:
        """Brings the samplers, which may be new, to the trainer's step."""
        self._samplers_version = None
        self._position = self._progress.prompts_used
        self._carried = self._progress.carried_prompts
        self._collector.drop_carried()
        self._engines.share_cores(concurrent=self._max_staleness > 0)
        self._engines.hand_to_samplers()
        self._sync()
        self._recovery.verify_logprobs()

    def _next_batch(self) -> Batch:
        step = self._progress.step + 1
        if self._max_staleness:
            self._sample_ahead(step)
            batch = self._ahead.popleft().result()
        else:
            batch = self._collect(step)
        if not 0 <= batch.metrics["staleness"] <= self._config.rollout.staleness_bound:
            raise RuntimeError(f"The samples of step {step} are {batch.metrics['staleness']} versions old.")
        signals.raise_if_pending()
        self._engines.hand_to_trainers()
        return batch

    def _sample_ahead(self, step: int) -> None:
        """Queues the batches from `step` on that the samplers' adapter is new enough for."""
        assert self._samplers_version is not None
        last = min(self._samplers_version + 1 + self._max_staleness, self._config.run.steps)
        for later in range(step + len(self._ahead), last + 1):
            self._ahead.append(self._thread.submit(self._collect, later))

    def _collect(self, step: int) -> Batch:
        batch = self._collector.collect(step, self._position, objective_of(self._config).resample, self._carried)
        self._position = batch.position
        self._carried = batch.carried
        return batch

    def _await_samplers(self) -> None:
        for batch in self._ahead:
            batch.result()

    def _sync(self) -> None:
        """Leaves the samplers idle, with the trainer's adapter."""
        self._await_samplers()
        if self._samplers_version != self._progress.step:
            self._engines.weight_sync.push(self._progress.step)
            self._samplers_version = self._progress.step

    def _drop_ahead(self) -> None:
        self._dropping_ahead.set()
        wait([batch for batch in reversed(self._ahead) if not batch.cancel()])
        self._dropping_ahead.clear()
        self._ahead.clear()

    def _check_stop(self) -> None:
        signals.raise_if_pending()
        if self._dropping_ahead.is_set():
            raise SamplingAbandoned
