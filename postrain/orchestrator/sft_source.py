"""Gives the loop its batches in SFT, which are rows of the data as they are."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from postrain import signals
from postrain.errors import PolicyDiverged
from postrain.orchestrator.advantages import samples_of
from postrain.orchestrator.batch_source import BatchSource
from postrain.orchestrator.collector import Batch, Evaluation
from postrain.samples import Sample
from postrain.store.checkpoints import Progress
from postrain.support.timing import Metrics, timed
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode


def _as_episode(prompt: Prompt) -> Episode:
    shown = prompt.demonstration
    assert shown is not None
    first, *more = shown.sequences
    prompt = replace(prompt, ids=first.prompt_ids)
    return Episode(prompt, first.completion, shown.messages, more_sequences=tuple(more))


class SftSource(BatchSource):
    """Each row is a group of one episode. Samplers, if there are any, get the adapter only for an evaluation."""

    def _next_batch(self) -> Batch:
        rows = self._config.rollout.prompts_per_step
        drawn = self._job.task.prompts.draw(self._progress.prompts_used, rows, self._progress.carried_prompts)
        episodes = list(map(_as_episode, drawn.prompts))
        trained = (sum(len(sequence.completion.sampled) for sequence in each.sequences) for each in episodes)
        metrics = {
            "length/mean": fmean(trained),
            "prompts/too_long": drawn.too_long,
            "epoch": drawn.position / self._job.task.prompts.epoch,
        }
        signals.raise_if_pending()
        self._engines.hand_to_trainers()
        return Batch([[episode] for episode in episodes], drawn.position, metrics, drawn.carried)

    def samples(self, batch: Batch, step: int) -> tuple[list[list[Sample]], Metrics]:
        return [samples_of(episode) for (episode,) in batch.groups], {}

    def use_adapter(self, progress: Progress, times: Metrics) -> None:
        self._progress = progress
        self.with_ready_samplers(self._engines.hand_to_samplers)

    def evaluate(self) -> Evaluation:
        """Computes the held-out loss, and with `eval.generate` also samples and scores."""
        generated = super().evaluate() if self._config.generates else Evaluation([], {})
        metrics = dict(generated.metrics)
        with timed(metrics, "eval"):
            metrics |= self.with_ready_samplers(self._held_out_losses)
        return Evaluation(generated.records, metrics)

    def _held_out_losses(self) -> Metrics:
        """Returns the mean cross-entropy per trained token, over all held-out rows and for each set."""
        prompts = self._job.task.prompts
        rows = zip(prompts.held_out_sets, prompts.held_out, strict=True)
        named = [(name, sample) for name, prompt in rows for sample in samples_of(_as_episode(prompt))]
        with self._engines.training():
            logprobs = self._engines.trainers.score([sample for _, sample in named])
        by_metric = defaultdict[str, list[float]](list)
        for (name, _), values in zip(named, logprobs, strict=True):
            by_metric["eval/loss"] += values
            by_metric[f"eval/{name}/loss"] += values
        losses = {metric: -sum(values) / len(values) for metric, values in by_metric.items()}
        if not all(map(math.isfinite, losses.values())):
            raise PolicyDiverged(self._progress.step)
        return losses
