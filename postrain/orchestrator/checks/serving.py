"""A probe adapter on each target must move the sampler's logprobs as it moves the trainer's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from postrain.adapter.spec import Probe
from postrain.cluster.engines import Engines
from postrain.cluster.faults import ActorLost
from postrain.errors import PostrainError
from postrain.orchestrator.checks.text import as_sample, natural_text
from postrain.orchestrator.job import Job
from postrain.samples import Decoding, Request

# How much is compared.
_PREFILL_TOKENS = 32
_STEM_TOKENS = 8  # that the decoded ones continue; few, as the sampler computes them again to score each text
_DECODE_TOKENS = 12
_DECODE_REQUESTS = 4
_TEXTS = 5  # for a target that the first text leaves in doubt
# Probes grow until they move logprobs this far on average, which is well above the rounding of the compute type.
_PROBE_SIZES = (0.1, 0.3, 1.0, 3.0, 10.0)
_CLEAR_EFFECT = {"float32": 0.01, "bfloat16": 0.5}
_ALLOWED_DEVIATION = {"float32": 0.02, "bfloat16": 0.3}  # of the served share from 1
_ALLOWED_MISMATCH = {"float32": 0.05, "bfloat16": 0.5}

_Logprobs = dict[tuple[int, ...], np.ndarray]  # of the compared tokens, which are the last ones, of each text


@dataclass(frozen=True)
class Served:
    target: str
    phase: str
    effect: float  # how far the probe moves the trainer's logprobs, on average
    share: float  # how much of that the sampler shows: 1 if it serves the target, 0 if it ignores or scrambles it
    dp_rank: int = 0  # the data-parallel rank whose share is furthest from 1


def served_share(wanted: np.ndarray, got: np.ndarray) -> float:
    """Returns the slope of `got` over `wanted` that has the least absolute error.

    The few tokens that change experts on one side only do not sway it.
    """
    moved = wanted != 0
    if not moved.any():
        return 0.0
    return float(np.quantile(got[moved] / wanted[moved], 0.5, weights=abs(wanted[moved]), method="inverted_cdf"))


def _distinct_texts(*served: list[_Logprobs]) -> list[tuple[int, ...]]:
    """The ranks have the same seeds, and so mostly the same texts."""
    return list(dict.fromkeys(text for by_rank in served for own in by_rank for text in own))


def _moved(logprobs: _Logprobs, base: _Logprobs, texts: Iterable[tuple[int, ...]]) -> np.ndarray:
    return np.concatenate([logprobs[text] - base[text] for text in texts])


@dataclass(frozen=True)
class _Phase:
    """Both engines' logprobs without an adapter, for the tokens on which prefill or decoding is compared."""

    name: str
    trainer: _Logprobs
    sampler: list[_Logprobs]

    @property
    def mismatch(self) -> float:
        return np.max([np.median(abs(_moved(own, self.trainer, own))) for own in self.sampler])

    def compare(self, probe: Probe, trainer: _Logprobs, sampler: list[_Logprobs]) -> Served:
        """Returns how much of the probe's effect the worst rank showed, given the logprobs under the probe."""
        by_rank = []
        for rank, own in enumerate(sampler):
            wanted = _moved(trainer, self.trainer, own)
            got = _moved(own, self.sampler[rank], own)
            by_rank.append(Served(probe[0], self.name, float(abs(wanted).mean()), served_share(wanted, got), rank))
        return max(by_rank, key=lambda served: abs(served.share - 1))


class _ServingCheck:
    """Compares the last tokens of `prompt` for prefill, and tokens that are sampled after `stem` for decoding.

    The sampler's logprobs are in a list by data-parallel rank, as each of those has its own attention.
    """

    def __init__(self, job: Job, engines: Engines, text: int = 0) -> None:
        self.engines = engines
        self.dtype = job.config.model.dtype
        self.rollout = job.config.rollout
        longest = job.config.rollout.max_length - 1
        lead = job.model.architecture.attention.min_test_context()
        self.decoded = min(_DECODE_TOKENS, longest // 2)
        self.prompt = natural_text(job, min(lead + _PREFILL_TOKENS, longest), text * _PREFILL_TOKENS)
        self.stem = self.prompt[: min(lead + _STEM_TOKENS, longest - self.decoded)]
        self.start = max(1, len(self.prompt) - _PREFILL_TOKENS)

    def trainer_logprobs(self, texts: Sequence[Sequence[int]], start: int, probe: Probe) -> _Logprobs:
        with self.engines.training():
            scores = self.engines.trainers.score([as_sample(list(ids), start) for ids in texts], probe)
        return {tuple(ids): np.array(each) for ids, each in zip(texts, scores, strict=True)}

    def sampler_logprobs(self, texts: Sequence[Sequence[int]], start: int) -> list[_Logprobs]:
        by_rank = self.engines.samplers.score([list(ids) for ids in texts])[: self.rollout.ranks : self.rollout.tp]
        return [
            {tuple(ids): np.array(each[start - 1 :]) for ids, each in zip(texts, scores, strict=True)}
            for scores in by_rank
        ]

    def size_probe(self, target: str, base: _Logprobs) -> tuple[Probe, _Logprobs]:
        """Returns the smallest probe that has a clear effect, and the trainer's logprobs of the prompt under it."""
        for size in _PROBE_SIZES:
            logprobs = self.trainer_logprobs([self.prompt], self.start, (target, size))
            if abs(_moved(logprobs, base, base)).mean() >= _CLEAR_EFFECT[self.dtype]:
                break
        return (target, size), logprobs

    def sample(self) -> list[_Logprobs]:
        """Returns the texts that each data-parallel rank samples, with the logprobs that it records for them."""
        decoding = Decoding(1.0, 1.0, self.decoded, stop_ids=())
        ranks = range(self.rollout.dp)
        by_rank: list[_Logprobs] = [{} for _ in ranks]
        # Half of the ranks at a time: the others are idle, and their experts must serve the adapter all the same.
        for busy in filter(None, (ranks[::2], ranks[1::2])):
            requests = [Request(self.stem, seed, rank) for rank in busy for seed in range(_DECODE_REQUESTS)]
            ended = self.engines.samplers.replicas[0].generate_all(requests, decoding)
            for request, completion in zip(requests, ended, strict=True):
                by_rank[request.group][(*self.stem, *completion.ids)] = np.array(completion.logprobs)
        return by_rank

    def run(self, targets: list[str]) -> list[Served]:
        nothing = (targets[-1], 0.0)
        of_prompt = self.trainer_logprobs([self.prompt], self.start, nothing)
        probes = dict(self.size_probe(target, of_prompt) for target in targets)
        prefilled = {}
        sampled = {}
        for probe in probes:
            self.engines.weight_sync.push(-1, probe)
            prefilled[probe] = self.sampler_logprobs([self.prompt], self.start)
            sampled[probe] = self.sample()
        self.engines.weight_sync.push(-1, nothing)
        texts = _distinct_texts(*sampled.values())
        stem = len(self.stem)
        prefill = _Phase("prefill", of_prompt, self.sampler_logprobs([self.prompt], self.start))
        decode = _Phase("decode", self.trainer_logprobs(texts, stem, nothing), self.sampler_logprobs(texts, stem))
        if not (gap := np.maximum(prefill.mismatch, decode.mismatch)) <= _ALLOWED_MISMATCH[self.dtype]:
            raise PostrainError(f"Without an adapter, the sampler's and trainer's logprobs differ by {gap:.3g}.")
        results = []
        for probe, wanted in probes.items():
            results.append(prefill.compare(probe, wanted, prefilled[probe]))
            wanted = self.trainer_logprobs(_distinct_texts(sampled[probe]), stem, probe)
            results.append(decode.compare(probe, wanted, sampled[probe]))
        return results


def _typical(result: Served, others: list[Served]) -> Served:
    """Returns the one with the median share among the results for the same target and phase."""
    same = [result, *(each for each in others if (each.target, each.phase) == (result.target, result.phase))]
    return sorted(same, key=lambda each: each.share)[len(same) // 2]


def check_serving(job: Job, engines: Engines) -> list[Served]:
    """Raises unless the sampler serves the adapter on every target and data-parallel rank, in prefill and decoding."""

    def is_off(result: Served) -> bool:
        return not abs(result.share - 1) <= _ALLOWED_DEVIATION[job.config.model.dtype]

    results = _ServingCheck(job, engines).run(job.model.spec.targets)
    if doubted := sorted({result.target for result in results if is_off(result)}):
        # On some texts a few tokens carry most of a probe's effect, and rounding sways them. A fault shows on all.
        again = [each for text in range(1, _TEXTS) for each in _ServingCheck(job, engines, text).run(doubted)]
        results = [_typical(result, again) for result in results]
    for result in results:
        if is_off(result):
            advice = "Remove it from lora.targets."
            if job.config.rollout.dp > 1:
                advice = f"That is on data-parallel rank {result.dp_rank}. Try rollout.dp=1, or remove the target."
            raise PostrainError(
                f"The sampler does not serve the adapter on {result.target}: in {result.phase}, a probe moves the "
                f"trainer's logprobs by {result.effect:.3g}, and the sampler's by {result.share:.0%} of that. {advice}"
            )
    return results


def check_sampler_alone(job: Job, engines: Engines) -> None:
    """Raises unless a probe on each target moves every rank's logprobs, which is all that shows without a trainer."""
    lead = job.model.architecture.attention.min_test_context()
    ids = natural_text(job, min(lead + _PREFILL_TOKENS, job.config.rollout.max_length - 1))

    def logprobs(probe: Probe | None) -> np.ndarray:
        engines.samplers.load_stored(-1, probe)
        return np.array(engines.samplers.score([ids]))[:, 0]

    base = logprobs(None)
    noise = abs(logprobs(None) - base).mean()  # a GPU adds up in an order that varies
    for target in job.model.spec.targets:
        if not any(abs(logprobs((target, size)) - base).mean(1).min() > 2 * noise for size in _PROBE_SIZES[2:]):
            raise PostrainError(
                f"The sampler does not serve the adapter on {target}: a probe does not move its logprobs."
            )


def check_policy(job: Job, engines: Engines) -> None:
    """Raises unless every sampler rank gives the trainer's logprobs. Call it after a sync."""
    ids = natural_text(job, min(1 + _PREFILL_TOKENS, job.config.rollout.max_length - 1))
    with engines.training():
        wanted = np.array(engines.trainers.score([as_sample(ids, 1)]))
    for actor, got in zip(engines.samplers.actors, engines.samplers.score([ids]), strict=True):
        if not (gap := np.median(abs(wanted - got))) <= _ALLOWED_MISMATCH[job.config.model.dtype]:
            raise ActorLost(f"{actor.name}'s logprobs differ from the trainer's by {gap:.3g}.", [actor.name])
