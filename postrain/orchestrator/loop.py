"""The loop: sample, score, compute advantages, update, and give the samplers the new adapter.

In SFT the source reads its batches instead. A loop is one attempt at a job. Whatever goes wrong in it is for
`supervisor.py`, which saves and makes the next.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from postrain.algo.recipe import Recipe
from postrain.guard.actions import Guard
from postrain.guard.diagnosis import Finding
from postrain.orchestrator.batch_source import BatchSource
from postrain.orchestrator.checkpointer import Checkpointer
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.job import Job
from postrain.orchestrator.recovery import Recovery
from postrain.orchestrator.run_log import RunLog, step_metrics
from postrain.orchestrator.sft_source import SftSource
from postrain.orchestrator.starting_point import StartingPoint
from postrain.orchestrator.startup import RunningEngines
from postrain.store.checkpoints import Progress
from postrain.store.events import Event
from postrain.store.run_folder import EVAL_PENDING
from postrain.support.timing import Metrics, timed


@dataclass(frozen=True)
class Finished:
    """The last step is trained and saved."""


@dataclass(frozen=True)
class Rollback:
    """The guard has taken the run folder back to before a collapse. The trainer's state is to be dropped."""

    event: Event


@dataclass(frozen=True)
class Services:
    """What all attempts at a job share."""

    running: RunningEngines
    recovery: Recovery
    deadline: Deadline
    log: RunLog
    audit_once: Callable[[], None]  # holds memory against the plan, when it is first called


class Loop:
    """Trains from a starting point, which the trainer has loaded, up to `run.steps`."""

    def __init__(self, job: Job, start: StartingPoint, services: Services) -> None:
        self.job = job
        self.services = services
        self.config = start.config
        self.progress = start.progress  # the steps whose update the trainer has made
        self.trainers = services.running.engines.trainers
        self.deadline = services.deadline
        self.log = services.log
        source = SftSource if start.config.is_sft else BatchSource
        self.source = source(job, start, services.running.engines, services.recovery)
        self.guard = Guard(start.config, job.folder, start.progress.step)
        self.checkpointer = Checkpointer(job, start, services.running, self.guard, services.deadline)

    def run(self) -> Finished | Rollback:
        """Trains. A signal or the time limit raises `StopRequested`, but never amid an update or a save."""
        if rollback := self.guard.resume():
            return Rollback(rollback)
        self._evaluate_start()
        self.checkpointer.link_best()
        for step in range(self.progress.step + 1, self.config.run.steps + 1):
            recipe = Recipe.at(self.config, step)  # this step's learning rate, KL coefficient and so on
            times = Metrics()

            self.deadline.require_time("step")
            with timed(times, "wait", "step"):
                batch = self.source.next_batch()  # sampled and scored; the trainer now has any shared GPUs

            self.deadline.require_time("train")
            with timed(times, "train", "step"):
                samples, preparation = self.source.samples(batch, step)  # with their advantages
                self.log.write_samples(step, batch, samples)
                update = self.trainers.update(samples, step)
            self.progress = Progress(self.progress.seed, step, int(update["updates"]), batch.position, batch.carried)
            metrics = step_metrics(batch, recipe, samples, preparation | update, times)
            if evaluating := self._is_due(self.config.eval.every):
                self.log.upload_samples(step, batch, samples)
            del batch, samples  # with their routes they can be gigabytes

            with self._logged_if_cut_short(metrics):
                with timed(metrics, "step"):
                    self.source.use_adapter(self.progress, metrics)  # the samplers get the GPUs and the new adapter
                self.deadline.record(metrics)
                if evaluating:
                    metrics |= self._evaluate()
            findings = self._log_step(metrics)

            self.checkpointer.finish(wait=bool(findings or metrics["not_finite"]))  # a rollback may need that one
            if rollback := self.guard.act(findings):
                return Rollback(rollback)
            self.source.with_ready_samplers(self.services.audit_once)
            self.checkpointer.check_metric(metrics)
            if self._is_due(self.config.checkpoint.every) or self.checkpointer.is_best(step):
                self.checkpointer.begin(self.progress)
        self.checkpointer.finish(wait=True)
        return Finished()

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return step == self.config.run.steps or (every > 0 and step % every == 0)

    def _evaluate(self) -> Metrics:
        if not self.job.task.prompts.held_out:
            return {}
        self.deadline.require_time("eval")
        evaluation = self.source.evaluate()
        self.log.write_eval_samples(self.progress.step, evaluation)
        self.deadline.record(evaluation.metrics)
        return evaluation.metrics

    def _evaluate_start(self) -> None:
        """Evaluates before the first step, or makes up an evaluation that the attempt before was cut short in."""
        step = self.progress.step
        if step == 0 or self.job.folder.awaits_evaluation(step):
            self.log.write_evaluation(step, metrics := self._evaluate())
            self.checkpointer.check_metric(metrics)
            if step:  # without a checkpoint, the next job would evaluate again
                self.job.note_progress()

    def _log_step(self, metrics: Metrics) -> list[Finding]:
        """Writes the step's line, and returns what the guard finds in it."""
        findings = self.guard.observe(self.progress.step, metrics)
        self.log.write_step(self.progress.step, metrics)
        self.services.recovery.record_step(self.progress.step)
        return findings

    @contextmanager
    def _logged_if_cut_short(self, metrics: Metrics) -> Iterator[None]:
        """Logs the step even if the block fails. With its update a step is finished, and its checkpoint needs its line.

        The next attempt makes up the evaluation, and acts on the guard's findings.
        """
        try:
            yield
        except Exception:
            if self._is_due(self.config.eval.every):
                metrics[EVAL_PENDING] = 1
            self.guard.postpone(self._log_step(metrics))
            raise
