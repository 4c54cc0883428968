"""The RL loop."""

import math
from contextlib import closing
from dataclasses import replace

from postrain.algo.recipe import Recipe
from postrain.batch import Collector, Metrics, records, timed
from postrain.config import as_overrides
from postrain.job import Job
from postrain.launch import Loaded
from postrain.rollouts import Rollouts
from postrain.supervisor import Supervisor
from postrain.tasks.summary import summarize
from postrain.tracking.checkpoints import Manifest, Order
from postrain.tracking.console import StepLines, say
from postrain.tracking.events import Event
from postrain.tracking.wandb_log import WandbLog


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Loop:
    def __init__(self, job: Job, loaded: Loaded, wandb: WandbLog) -> None:
        self.job, self.loaded, self.engines, self.folder, self.wandb = job, loaded, loaded.engines, job.folder, wandb
        self.lines = StepLines(job.config.run.steps)
        self.audited = self.saving = False

    def run(self) -> None:
        self.start()
        try:
            while rollback := self.train():
                say(f"Rolling back to step {rollback.rolled_back_to} with {as_overrides(rollback.overrides)}")
                self.job.find_start()
                self.start()
                self.engines.write_adapter(self.folder.adapter)
        except BaseException:
            if self.saving:
                self.engines.rescue_save()
            raise

    def train(self) -> Event | None:
        """Up to the last step, or to a rollback."""
        with closing(Rollouts(self.collector, self.progress)) as self.rollouts:
            self.rollouts.sync(self.progress.step)
            if self.progress.step == 0 and (metrics := self.evaluate()):
                self.log(metrics)
            while (step := self.progress.step + 1) <= self.config.run.steps:
                metrics = self.step(step)
                last = step == self.config.run.steps
                if last or _due(step, self.config.eval.every):
                    metrics |= self.evaluate()
                findings = self.supervisor.observe(step, metrics)
                self.log(metrics)
                self.finish_save(wait=bool(findings or metrics["not_finite"]))  # the guard may need that checkpoint
                if rollback := self.supervisor.act(findings):
                    return rollback
                if not self.audited:
                    self.loaded.audit(self.job, "after_first_step")
                    self.audited = True
                if last or _due(step, self.config.checkpoint.every):
                    self.save()
        self.finish_save(wait=True)
        return None

    def start(self) -> None:
        """From the job's checkpoint, its warm start or a fresh adapter."""
        self.config, self.progress = self.job.config, self.job.progress
        self.collector = Collector(self.config, self.job.task, self.engines)
        self.engines.on_trainers("reset", self.config)
        if resume := self.job.resume:
            say(f"Resuming from {resume.folder}")
            self.engines.on_trainers("load_checkpoint", resume.folder, self.progress.optimizer_steps)
        elif warm_start := self.job.warm_start:
            self.engines.on_trainers("warm_start", warm_start.folder)
        self.folder.begin(self.config, self.progress.step)
        self.supervisor = Supervisor(self.config, self.folder, self.progress.step)

    def step(self, step: int) -> Metrics:
        recipe, times = Recipe.at(self.config, step), Metrics()
        with timed(times, "step"):
            with timed(times, "wait"):
                batch = self.rollouts.take(step)
            with timed(times, "train"), self.engines.training():
                groups, trained = self.collector.weigh(batch.groups, recipe)
                self.folder.log_samples(step, lines := records(batch.groups, groups))
                trained |= self.engines.on_batch("train_step", groups, step)
            with timed(times, "wait"):
                due = self.rollouts.sync_is_due()
            with timed(times, "sync"):
                if due:
                    self.rollouts.sync(step)
        times["tokens_per_s/train"] = sum(len(sample) for group in groups for sample in group) / times["time/train"]
        if _due(step, self.config.eval.every) or step == self.config.run.steps:
            self.wandb.log_samples(step, lines)
        updates = int(trained["updates"])
        self.progress = replace(self.progress, step=step, optimizer_steps=updates, prompts_used=batch.position)
        finite = {name: value for name, value in trained.items() if math.isfinite(value)}
        return batch.metrics | recipe.metrics() | finite | {"not_finite": int(finite != trained)} | times

    def evaluate(self) -> Metrics:
        metrics = Metrics()
        if held_out := self.job.task.prompts.held_out:
            with timed(metrics, "eval"):
                self.rollouts.sync(self.progress.step)
                summary = summarize(self.collector.play(held_out, 1, self.config.eval.temperature, "eval", {}))
            metrics |= {
                "eval/reward": summary["reward/mean"],
                "eval/length": summary["length/mean"],
                "eval/failed": summary["reward/failed"],
            }
        return metrics

    def log(self, metrics: Metrics) -> None:
        self.folder.log_metrics(self.progress.step, metrics)
        self.lines.show(self.progress.step, metrics)
        self.wandb.log(self.progress.step, metrics)

    def save(self) -> None:
        """The trainer writes in the background."""
        self.finish_save(wait=True)
        step = self.progress.step
        manifest = Manifest(self.progress, self.loaded.fingerprint, self.job.model.spec.settings())
        obsolete = self.supervisor.obsolete_checkpoints(step)
        self.engines.begin_save(Order(self.folder.checkpoint(step), manifest, self.folder.adapter, obsolete))
        self.saving = True

    def finish_save(self, wait: bool) -> None:
        self.saving = self.saving and not all(self.engines.on_trainers("finish_save", wait))
