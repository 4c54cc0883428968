"""The RL loop."""

import math
from contextlib import closing
from dataclasses import replace

from postrain import signals
from postrain.algo.recipe import Recipe
from postrain.cluster.faults import ActorLost
from postrain.config import as_overrides
from postrain.errors import PolicyDiverged, PostrainError, first_line
from postrain.guard.actions import Guard
from postrain.guard.diagnosis import Finding
from postrain.monitor.console import StepLines, say
from postrain.monitor.wandb_log import WandbLog
from postrain.orchestrator.batch import Collector, Metrics, records, timed
from postrain.orchestrator.batch_source import Rollouts
from postrain.orchestrator.checkpointer import Checkpointer
from postrain.orchestrator.credit import compute_advantages
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.ending import DIVERGED, last_sound_version, last_words
from postrain.orchestrator.job import Job
from postrain.orchestrator.recovery import Recovery
from postrain.orchestrator.startup import RunningEngines
from postrain.signals import StopRequested
from postrain.store.events import Event
from postrain.store.run_folder import EVAL_PENDING


class Loop:
    def __init__(self, job: Job, loaded: RunningEngines, wandb: WandbLog, deadline: Deadline, in_sweep: bool) -> None:
        self.job = job
        self.loaded = loaded
        self.engines = loaded.engines
        self.folder = job.folder
        self.wandb = wandb
        self.deadline = deadline
        self.in_sweep = in_sweep
        self.progress = job.progress
        self.lines = StepLines(job.config.run.steps)
        self.recovery = Recovery(job, loaded)
        self.audited = False
        self.rolled_back = False
        self.worth_saving = False  # whether the trainer's state is that of `progress`, and the run stands by it

    def run(self) -> None:
        """Whatever ends the run early, its finished steps are saved first if the trainer can still do that."""
        with signals.caught(defer=True):
            try:
                self.train_with_restarts()
            except Exception as cause:
                self.end_early(cause)
                raise

    def train_with_restarts(self) -> None:
        """Starts again from a checkpoint after a rollback, and when a trainer rank is lost."""
        while True:
            try:
                if self.recovery.mend() or self.rolled_back:
                    self.job.find_start()
                self.start()
                if not (rollback := self.train()):
                    return
                self.worth_saving = False
                say(f"Rolling back to step {rollback.rolled_back_to} with {as_overrides(rollback.overrides)}")
                self.rolled_back = True
                self.checkpointer.note_progress()  # the run folder has the guard's change
            except ActorLost as lost:
                self.save_finished_steps()  # the ranks may be alive, though they are to be replaced
                self.recovery.note(lost, with_trainer=True)

    def start(self) -> None:
        self.config = self.job.config
        self.progress = self.job.progress
        self.collector = Collector(self.config, self.job.task, self.engines)
        self.checkpointer = Checkpointer(self.job, self.loaded, self.deadline)
        if self.job.resume:
            say(f"Resuming from {self.job.resume.folder}")
        self.load_adapter()
        self.folder.begin(self.config, self.progress.step)
        self.guard = Guard(self.config, self.folder, self.progress.step)
        if self.rolled_back:
            self.engines.write_adapter(self.folder.adapter)
            self.rolled_back = False
        self.worth_saving = True

    def load_adapter(self) -> None:
        """Gives the trainer the job's checkpoint, its warm start or a fresh adapter."""
        self.engines.on_trainers("reset", self.job.config)
        if resume := self.job.resume:
            self.engines.on_trainers("load_checkpoint", resume.folder, self.job.progress.optimizer_steps)
        elif warm_start := self.job.warm_start:
            self.engines.on_trainers("warm_start", warm_start.folder)

    def train(self) -> Event | None:
        """Trains up to the last step or a rollback. A signal and the job's end raise `StopRequested`."""
        if rollback := self.guard.resume():
            return rollback
        with closing(Rollouts(self.collector, self.recovery, self.progress)) as self.rollouts:
            self.evaluate_start()
            while (step := self.progress.step + 1) <= self.config.run.steps:
                metrics = self.update(step)
                try:
                    self.sync_and_evaluate(metrics)
                except Exception:  # with its update the step is finished, and a checkpoint of it needs its line
                    self.guard.postpone(self.log(step, metrics))
                    raise
                findings = self.log(step, metrics)
                self.checkpointer.finish(wait=bool(findings or metrics["not_finite"]))  # the guard may need that one
                if rollback := self.guard.act(findings):
                    return rollback
                if not self.audited:
                    self.rollouts.surviving(lambda: self.loaded.audit(self.job, "after_first_step"))
                    self.audited = True
                if self.due(self.config.checkpoint.every):
                    self.save()
        self.checkpointer.finish(wait=True)
        return None

    def due(self, every: int) -> bool:
        return self.progress.step == self.config.run.steps or (every > 0 and self.progress.step % every == 0)

    def update(self, step: int) -> Metrics:
        """Samples a batch and trains on it. An update that has begun is completed even if the run is told to stop."""
        self.deadline.require_time("step")
        recipe = Recipe.at(self.config, step)
        times = Metrics()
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
        times["tokens_per_s/train"] = sum(len(sample) for group in groups for sample in group) / times["time/train"]
        if self.due(self.config.eval.every):
            self.wandb.log_samples(step, lines)
        finite = {name: value for name, value in trained.items() if math.isfinite(value)}
        return batch.metrics | recipe.metrics() | finite | {"not_finite": int(finite != trained)} | times

    def sync_and_evaluate(self, metrics: Metrics) -> None:
        """Adds to the step's metrics. If it is cut short, they say so, and the next start makes up the evaluation."""
        if self.due(self.config.eval.every):
            metrics[EVAL_PENDING] = 1
        with timed(metrics, "step"):
            self.rollouts.advance(self.progress, metrics)
        self.deadline.record(metrics)
        if EVAL_PENDING in metrics:
            metrics |= self.evaluate()
            del metrics[EVAL_PENDING]

    def evaluate(self) -> Metrics:
        if self.job.task.prompts.held_out:
            self.deadline.require_time("eval")
        metrics = self.rollouts.evaluate()
        self.deadline.record(metrics)
        return metrics

    def evaluate_start(self) -> None:
        """Before the first step, and after a step whose evaluation was cut short."""
        if self.progress.step == 0 or self.folder.awaits_evaluation(self.progress.step):
            metrics = self.evaluate()
            self.folder.log_evaluation(self.progress.step, metrics)
            if self.progress.step:  # without a checkpoint, the next job would evaluate again
                self.checkpointer.note_progress()
            if metrics:
                self.show(metrics)

    def log(self, step: int, metrics: Metrics) -> list[Finding]:
        findings = self.guard.observe(step, metrics)
        self.folder.log_metrics(step, metrics)
        self.show(metrics)
        self.recovery.reached(step)
        return findings

    def show(self, metrics: Metrics) -> None:
        self.lines.show(self.progress.step, metrics)
        self.wandb.log(self.progress.step, metrics)

    def save(self, prune: bool = True) -> None:
        self.checkpointer.finish(wait=True)  # which checkpoints there are decides which are obsolete
        self.checkpointer.begin(self.progress, self.guard.obsolete_checkpoints(self.progress.step) if prune else [])

    def save_finished_steps(self, prune: bool = True) -> PostrainError | None:
        """Saves the steps since the last checkpoint, or returns why the trainer could not."""
        if not self.worth_saving:
            return None
        self.worth_saving = False
        try:
            if self.checkpointer.settle(self.progress):
                self.save(prune)
                self.checkpointer.finish(wait=True)
        except PostrainError as failure:
            return failure
        return None

    def end_early(self, cause: Exception) -> None:
        """Saves, and notes on `cause` what is kept and how to go on. Raises if the run ends for another reason."""
        diverged = isinstance(cause, PolicyDiverged)
        failure = self.save_finished_steps(prune=not diverged)
        end: BaseException = cause
        if isinstance(cause, StopRequested):
            if failure:
                end = failure
            elif self.deadline.missed and not signals.pending():
                end = signals.out_of_time(self.deadline.missed)
        elif failure and str(failure) != str(cause):
            end.add_note(f"Step {self.progress.step} could not be saved: {first_line(failure)}")
        went_back = isinstance(cause, PolicyDiverged) and self.go_back_before(cause)
        if words := last_words(self.job, cause, went_back, self.in_sweep):
            end.add_note(words)
        if end is not cause:
            raise end from None

    def go_back_before(self, divergence: PolicyDiverged) -> bool:
        """Keeps a resume, and whoever serves the run's adapter, from the weights that an update has ruined, if any."""
        sound = last_sound_version(self.job)
        if divergence.version <= sound:
            if divergence.version > 0:
                divergence.add_note("That adapter has given finite ones before, so the sampler's GPU may be at fault.")
            return False
        divergence.add_note("Most likely optim.lr is too high.")
        for path in self.folder.set_aside(DIVERGED, after=sound):
            divergence.add_note(f"A checkpoint that may have the bad update is set aside, as {path}")
        try:
            self.job.find_start()
            self.load_adapter()
            self.engines.write_adapter(self.folder.adapter)
        except PostrainError as failure:
            divergence.add_note(f"Do not serve {self.folder.adapter}, which was not replaced: {first_line(failure)}")
        return True
