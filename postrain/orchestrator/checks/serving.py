"""A probe adapter on each target must move the sampler's logprobs as it moves the trainer's."""

from dataclasses import dataclass

import numpy as np

from postrain.adapter.spec import Probe
from postrain.cluster.engines import Engines
from postrain.cluster.faults import ActorLost
from postrain.errors import PostrainError
from postrain.orchestrator.checks.text import as_sample, natural_text
from postrain.orchestrator.job import Job
from postrain.samples import Completion, Decoding, Request

# How much is compared.
_PREFILL_TOKENS = 32
_DECODE_TOKENS = 12
_DECODE_REQUESTS = 4
_TEXTS = 5  # for a target that the first text leaves in doubt
# Probes grow until they move logprobs this far on average, which is well above the rounding of the compute type.
_PROBE_SIZES = (0.1, 0.3, 1.0, 3.0, 10.0)
_CLEAR_EFFECT = {"float32": 0.01, "bfloat16": 0.5}
_ALLOWED_DEVIATION = {"float32": 0.02, "bfloat16": 0.3}  # of the served share from 1
_ALLOWED_MISMATCH = {"float32": 0.05, "bfloat16": 0.5}

_Sampled = tuple[list[list[int]], np.ndarray]  # a data-parallel rank's texts, and its logprobs for them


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


def _distinct_texts(sampled: list[_Sampled]) -> list[list[int]]:
    """The ranks have the same seeds, and so mostly the same texts."""
    return [list(text) for text in dict.fromkeys(tuple(text) for own, _ in sampled for text in own)]


class _ServingCheck:
    """Logprobs are `[texts, tokens]`: the prompt's last tokens, and then the sampled ones.

    The sampler's have an axis in front for the data-parallel ranks, as each of those has its own attention.
    """

    def __init__(self, job: Job, engines: Engines, text: int = 0) -> None:
        self.job = job
        self.engines = engines
        self.dtype = job.config.model.dtype
        self.rollout = job.config.rollout
        attention = job.model.architecture.attention
        longest = job.config.rollout.max_length - 1
        lead = attention.min_test_context()
        self.decoded = min(_DECODE_TOKENS, longest // 2)
        self.prompt = natural_text(job, min(lead + _PREFILL_TOKENS, longest - self.decoded), text * _PREFILL_TOKENS)
        self.start = max(1, len(self.prompt) - _PREFILL_TOKENS)
        self._prompt_logprobs: dict[Probe, np.ndarray] = {}

    def _trainer_score(self, texts: list[list[int]], start: int, probe: Probe) -> np.ndarray:
        with self.engines.training():
            return np.array(self.engines.trainers.score([as_sample(ids, start) for ids in texts], probe))

    def trainer_prompt_logprobs(self, probe: Probe) -> np.ndarray:
        if probe not in self._prompt_logprobs:
            self._prompt_logprobs[probe] = self._trainer_score([self.prompt], self.start, probe)
        return self._prompt_logprobs[probe]

    def trainer_logprobs(self, texts: list[list[int]], probe: Probe) -> np.ndarray:
        """Scores continuations of the prompt as a group, so that the prompt is computed once."""
        of_prompt = self.trainer_prompt_logprobs(probe).repeat(len(texts), 0)
        return np.concatenate([of_prompt, self._trainer_score(texts, len(self.prompt), probe)], 1)

    def sampler_logprobs(self, texts: list[list[int]]) -> np.ndarray:
        by_rank = self.engines.samplers.score(texts)[: self.rollout.ranks : self.rollout.tp]
        return np.array(by_rank)[..., self.start - 1 :]

    def size_probe(self, target: str, base: np.ndarray) -> Probe:
        for size in _PROBE_SIZES:
            if abs(self.trainer_prompt_logprobs((target, size)) - base).mean() >= _CLEAR_EFFECT[self.dtype]:
                break
        return target, size

    def sample(self, probe: Probe) -> list[_Sampled]:
        """Returns the texts that each data-parallel rank samples under the probe, and its logprobs for them."""
        self.engines.weight_sync.push(-1, probe)
        decoding = Decoding(1.0, 1.0, self.decoded, stop_ids=())
        ranks = range(self.rollout.dp)
        completions: dict[int, list[Completion]] = {rank: [] for rank in ranks}
        # Half of the ranks at a time: the others are idle, and their experts must serve the adapter all the same.
        for busy in filter(None, (ranks[::2], ranks[1::2])):
            requests = [Request(self.prompt, seed, rank) for rank in busy for seed in range(_DECODE_REQUESTS)]
            ended = self.engines.samplers.replicas[0].generate_all(requests, decoding)
            for request, completion in zip(requests, ended, strict=True):
                completions[request.group].append(completion)
        return [
            ([self.prompt + c.ids for c in own], np.array([[*prefill, *c.logprobs] for c in own]))
            for own, (prefill,) in zip(completions.values(), self.sampler_logprobs([self.prompt]), strict=True)
        ]

    def run(self, targets: list[str]) -> list[Served]:
        nothing = (targets[-1], 0.0)
        base = self.trainer_prompt_logprobs(nothing)
        probes = [self.size_probe(target, base) for target in targets]
        sampled = [self.sample(probe) for probe in probes]
        self.engines.weight_sync.push(-1, nothing)
        texts = _distinct_texts([each for by_rank in sampled for each in by_rank])
        bases = dict(zip(map(tuple, texts), self.trainer_logprobs(texts, nothing), strict=True))
        pairs = zip(probes, sampled, strict=True)
        return [served for probe, by_rank in pairs for served in self.compare(probe, by_rank, bases)]

    def compare(self, probe: Probe, sampled: list[_Sampled], bases: dict[tuple[int, ...], np.ndarray]) -> list[Served]:
        """Returns how much of the probe's effect the worst rank showed in each phase.

        `bases` has the trainer's logprobs of each text without an adapter, and the sampler now holds none either.
        """
        texts = _distinct_texts(sampled)
        trainer_base = np.array([bases[tuple(text)] for text in texts])
        sampler_base = self.sampler_logprobs(texts)
        if not (gap := np.median(abs(trainer_base - sampler_base), axis=(1, 2)).max()) <= _ALLOWED_MISMATCH[self.dtype]:
            raise PostrainError(f"Without an adapter, the sampler's and trainer's logprobs differ by {gap:.3g}.")
        change = self.trainer_logprobs(texts, probe) - trainer_base
        results = []
        for phase, part in (("prefill", np.s_[0, : -self.decoded]), ("decode", np.s_[:, -self.decoded :])):
            by_rank = []
            for rank, (own, logprobs) in enumerate(sampled):
                rows = [texts.index(text) for text in own]
                wanted = change[rows][part]
                got = (logprobs - sampler_base[rank, rows])[part]
                if wanted.size:
                    by_rank.append(Served(probe[0], phase, float(abs(wanted).mean()), served_share(wanted, got), rank))
            if by_rank:
                results.append(max(by_rank, key=lambda served: abs(served.share - 1)))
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
