"""Writes a step's samples and metrics to the run folder, the console and Weights & Biases."""

import math
from collections.abc import Sequence

from postrain.algo.loss import is_finite_update
from postrain.algo.recipe import Recipe
from postrain.monitor.console import StepLines
from postrain.monitor.wandb_log import WandbLog
from postrain.orchestrator.collector import Batch, Evaluation
from postrain.orchestrator.sample_records import sample_records
from postrain.samples import Sample
from postrain.store.run_folder import RunFolder
from postrain.support.timing import Metrics

Samples = Sequence[Sequence[Sample]]  # by group


class RunLog:
    def __init__(self, folder: RunFolder, wandb: WandbLog, steps: int) -> None:
        self._folder = folder
        self._wandb = wandb
        self._console = StepLines(steps)

    def write_samples(self, step: int, batch: Batch, samples: Samples) -> None:
        self._folder.log_samples(step, sample_records(batch.groups, samples))

    def write_eval_samples(self, step: int, evaluation: Evaluation) -> None:
        if evaluation.records:
            self._folder.log_eval_samples(step, evaluation.records)

    def upload_samples(self, step: int, batch: Batch, samples: Samples) -> None:
        self._wandb.log_samples(step, sample_records(batch.groups, samples))

    def write_step(self, step: int, metrics: Metrics) -> None:
        self._folder.log_metrics(step, metrics)
        self._show(step, metrics)

    def write_evaluation(self, step: int, metrics: Metrics) -> None:
        """Adds an evaluation that was made apart from its step to that step's line."""
        self._folder.log_evaluation(step, metrics)
        if metrics:
            self._show(step, metrics)

    def _show(self, step: int, metrics: Metrics) -> None:
        self._console.show(step, metrics)
        self._wandb.log(step, metrics)


def step_metrics(batch: Batch, recipe: Recipe, samples: Samples, update: Metrics, times: Metrics) -> Metrics:
    """Returns a step's metrics up to its update. Those of the update that are not finite are left out, and flagged."""
    finite = {name: value for name, value in update.items() if math.isfinite(value)}
    tokens = sum(len(sample) for group in samples for sample in group)
    speed = {"tokens_per_s/train": tokens / times["time/train"]}
    flag = {"not_finite": int(not is_finite_update(update))}
    return batch.metrics | recipe.metrics() | finite | flag | times | speed
