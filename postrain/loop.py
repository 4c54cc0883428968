"""The RL loop."""

import math
import time
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import replace

from postrain import signals
from postrain.algo.recipe import Recipe
from postrain.batch import Collector, Metrics, records, timed
from postrain.cluster.faults import ActorLost
from postrain.config import as_overrides
from postrain.credit import compute_advantages
from postrain.deadline import Deadline
from postrain.guarding import Guard
from postrain.job import Job
from postrain.launch import Loaded
from postrain.recovery import Recovery
from postrain.rollouts import Rollouts
from postrain.tracking.checkpoints import Order
from postrain.tracking.console import StepLines, say
from postrain.tracking.events import Event
from postrain.tracking.run_folder import EVAL_PENDING
from postrain.tracking.wandb_log import WandbLog


class Loop:
    def __init__(self, job: Job, loaded: Loaded, wandb: WandbLog, deadline: Deadline) -> None:
        self.job, self.loaded, self.engines, self.folder, self.wandb = job, loaded, loaded.engines, job.folder, wandb
        self.lines, self.recovery = StepLines(job.config.run.steps), Recovery(job, loaded)
        self.deadline = deadline
        self.audited = self.saving = self.rolled_back = False

    def run(self) -> None:
        """Starts again from a checkpoint after a rollback, and when a trainer rank is lost."""
        with signals.caught(defer=True):
            while True:
                try:
                    if self.recovery.mend() or self.rolled_back:
                        self.job.find_start()
                    self.start()
                    if not (rollback := self.train()):
                        return
                    say(f"Rolling back to step {rollback.rolled_back_to} with {as_overrides(rollback.overrides)}")
                    self.rolled_back = True
                    self.note_progress()  # the run folder has the guard's change
                except ActorLost as lost:
                    self.recovery.note(lost, with_trainer=True)
                except Exception:
                    if self.saving:
                        self.engines.rescue_save()
                    raise

    def start(self) -> None:
        """From the job's checkpoint, its warm start or a fresh adapter."""
        self.config, self.progress = self.job.config, self.job.progress
        self.collector = Collector(self.config, self.job.task, self.engines)
        self.saved_step, self.saving = self.progress.step, False
        self.engines.on_trainers("reset", self.config)
        if resume := self.job.resume:
            say(f"Resuming from {resume.folder}")
            self.engines.on_trainers("load_checkpoint", resume.folder, self.progress.optimizer_steps)
        elif warm_start := self.job.warm_start:
            self.engines.on_trainers("warm_start", warm_start.folder)
        self.folder.begin(self.config, self.progress.step)
        self.guard = Guard(self.config, self.folder, self.progress.step)
        if self.rolled_back:
            self.engines.write_adapter(self.folder.adapter)
            self.rolled_back = False

    def train(self) -> Event | None:
        """Up to the last step, a rollback, a signal to stop, the job's end, or the loss of samplers for good."""
        with closing(Rollouts(self.collector, self.recovery, self.progress)) as self.rollouts, suppress(CancelledError):
            self.evaluate_start()
            while (step := self.progress.step + 1) <= self.config.run.steps:
                metrics = self.step(step)
                if self.due(self.config.eval.every):
                    metrics |= self.evaluate()
                findings = self.guard.observe(step, metrics)
                self.folder.log_metrics(step, metrics)
                self.show(metrics)
                self.recovery.reached(step)
                self.finish_save(wait=bool(findings or metrics["not_finite"]))  # the guard may need that checkpoint
                if rollback := self.guard.act(findings):
                    return rollback
                if not self.audited:
                    self.rollouts.surviving(lambda: self.loaded.audit(self.job, "after_first_step"))
                    self.audited = True
                if self.due(self.config.checkpoint.every):
                    self.save()
        if self.saved_step < self.progress.step:
            self.save()
        self.finish_save(wait=True)
        if self.saved_step and (signals.pending() or self.rollouts.failure or self.deadline.missed):
            say(f"Step {self.saved_step} is saved. The same command with run.dir={self.folder.path} resumes the run.")
        if self.rollouts.failure:
            raise self.rollouts.failure
        if self.deadline.missed and not signals.pending():
            raise signals.out_of_time(self.deadline.missed)
        return None

    def due(self, every: int) -> bool:
        return self.progress.step == self.config.run.steps or (every > 0 and self.progress.step % every == 0)

    def step(self, step: int) -> Metrics:
        """Once the update has begun, the step is completed even if the run is told to stop."""
        self.deadline.require_time("step")
        recipe, times = Recipe.at(self.config, step), Metrics()
        with timed(times, "step"):
            with timed(times, "wait"):
                batch = self.rollouts.take()
            self.deadline.require_time("train")  # sampling may have taken longer than it used to
            with timed(times, "train"):
                groups, trained = compute_advantages(batch.groups, recipe, self.config, self.engines)
                self.folder.log_samples(step, lines := records(batch.groups, groups))
                trained |= self.engines.on_batch("train_step", groups, step)
            updates = int(trained["updates"])
            self.progress = replace(self.progress, step=step, optimizer_steps=updates, prompts_used=batch.position)
            with suppress(CancelledError):
                self.rollouts.advance(self.progress, times)
        self.deadline.record(times)
        times["tokens_per_s/train"] = sum(len(sample) for group in groups for sample in group) / times["time/train"]
        if self.due(self.config.eval.every):
            self.wandb.log_samples(step, lines)
        finite = {name: value for name, value in trained.items() if math.isfinite(value)}
        return batch.metrics | recipe.metrics() | finite | {"not_finite": int(finite != trained)} | times

    def evaluate(self) -> Metrics:
        try:
            return self.evaluate_in_time()
        except CancelledError:
            return {EVAL_PENDING: 1}

    def evaluate_in_time(self) -> Metrics:
        if self.job.task.prompts.held_out:
            self.deadline.require_time("eval")
        metrics = self.rollouts.evaluate()
        self.deadline.record(metrics)
        return metrics

    def evaluate_start(self) -> None:
        """Before the first step, and after a step whose evaluation was cut short."""
        if self.progress.step == 0 or self.folder.awaits_evaluation(self.progress.step):
            metrics = self.evaluate_in_time()
            self.folder.log_evaluation(self.progress.step, metrics)
            if self.progress.step:  # without a checkpoint, the next job would evaluate again
                self.note_progress()
            if metrics:
                self.show(metrics)

    def show(self, metrics: Metrics) -> None:
        self.lines.show(self.progress.step, metrics)
        self.wandb.log(self.progress.step, metrics)

    def save(self) -> None:
        """Starts saving a checkpoint, which the trainer writes in the background. A job with an end times its first."""
        self.finish_save(wait=True)
        began = time.perf_counter()
        step, manifest = self.progress.step, self.job.manifest(self.progress, self.loaded.fingerprint)
        obsolete = self.guard.obsolete_checkpoints(step)
        self.engines.begin_save(Order(self.folder.checkpoint(step), manifest, self.folder.adapter, obsolete))
        self.saved_step, self.saving = step, True
        if self.deadline.needs_save_time:
            self.finish_save(wait=True)
            self.deadline.save_s = time.perf_counter() - began

    def finish_save(self, wait: bool) -> None:
        if self.saving and all(self.engines.on_trainers("finish_save", wait)):
            self.saving = False
            self.note_progress()

    def note_progress(self) -> None:
        if not self.config.run.rehearsal:  # which starts afresh in every job
            signals.note_progress()
