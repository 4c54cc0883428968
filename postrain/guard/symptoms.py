"""Detects the symptoms of a collapse in a run's metrics. Each has a severity, at which 1 is an alarm."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from postrain.algo.reward_scale import RewardCurve

History = Sequence[Mapping[str, float]]  # a line for each step, the newest last
REWARD_COLLAPSE = "reward_collapse"
ENTROPY_EXPLOSION = "entropy_explosion"
ENTROPY_COLLAPSE = "entropy_collapse"
RUNAWAY_LENGTH = "runaway_length"
GROWING_MISMATCH = "growing_mismatch"
NOT_FINITE = "non_finite_gradient"
RISING_LOSS = "rising_loss"

_NO_ENTROPY = 0.05  # nats
_SHORT_OF_ALARM = 0.99
_MOST_SEVERE = 1e6  # keeps a fall to a huge penalty finite


@dataclass(frozen=True)
class Symptom:
    """How strongly the metrics show one kind of collapse, and a sentence with the figures that show it."""

    severity: float = 0.0
    evidence: str = ""
    steps: int = 1  # how many of the last steps show it
    rescaled: bool = False  # it compares rewards on different scales


def _series(history: History, key: str) -> np.ndarray:
    """Returns one metric over the steps that have it. A step whose update was not finite has no trainer metrics."""
    return np.array([line[key] for line in history if key in line])


def _by_cohort(history: History) -> History:
    """Replaces each step with carry-over, whose batch was chosen by length, by the cohort that it has completed."""

    def cohort(line: Mapping[str, float]) -> dict[str, float]:
        return {key.removeprefix("cohort/"): value for key, value in line.items() if key.startswith("cohort/")}

    return [each for line in history if (each := cohort(line) if "staleness_min" in line else line)]


@dataclass(frozen=True)
class _Rise:
    """A metric's rise from its lowest earlier mean over a window of steps to its mean over the last ones."""

    low: float
    recent: float
    steps: int
    noise_bound: float  # the most that noise explains
    low_steps: slice


def _rises(values: np.ndarray, window: int, errors: np.ndarray | None = None) -> Iterator[_Rise]:
    """Yields the rise of `values` over the last `window` steps.

    With `errors`, each step's standard error, it also yields the rises over ever longer windows, which see through more
    noise.
    """
    while len(values) > window:
        ends = np.arange(1, len(values) - window + 1)
        counts = np.minimum(ends, window)
        sums = np.concatenate([[0], np.cumsum(values)])
        means = (sums[ends] - sums[ends - counts]) / counts
        noise = 0 if errors is None else np.sqrt(np.mean(errors**2))
        # The longer the run, the luckier its best window: 4 standard errors at step 5, and 5.5 at step 500.
        noise_bound = (3.5 + math.log(len(values)) / 3) * noise * np.sqrt(1 / counts + 1 / window)
        best = np.argmin(means + noise_bound)
        low_steps = slice(ends[best] - counts[best], ends[best])
        yield _Rise(float(means[best]), float(values[-window:].mean()), window, float(noise_bound[best]), low_steps)
        if errors is None:
            return
        window *= 2


def _floor(lowest: float, highest: float, level: float) -> float:
    """Returns the reward to which a policy at `level` can fall.

    If it earns a good positive reward, penalties below 0 do not count.
    """
    return max(lowest, 0) if level > highest / 4 > 0 else lowest


def _reward_falls(curve: RewardCurve, window: int) -> Iterator[Symptom]:
    lows, means, highs, errors = curve.in_units()
    outsized = curve.outsized
    for rise in _rises(-means, window, errors):
        best = 0 - rise.low  # never -0
        recent = 0 - rise.recent
        if recent < best and (stake := best - _floor(lows.min(), highs.max(), best)) > 0:
            # Rounding may take a mean past the largest float.
            before, after = np.clip([best, recent], means.min(), means.max()) * curve.unit
            evidence = f"The reward fell from {before:.3g} to {after:.3g}."
            rescaled = bool(outsized[rise.low_steps].any() != outsized[-rise.steps :].any())
            fall = best - recent
            yield Symptom(fall / max(stake / 2, rise.noise_bound, fall / _MOST_SEVERE), evidence, rise.steps, rescaled)


def _reward_collapse(history: History, window: int) -> Iterator[Symptom]:
    """Detects a fall of the reward.

    It also looks at the ordinary steps alone, as the noise of one huge reward would hide every later fall.
    """
    if not (history := _by_cohort(history)):
        return
    curve = RewardCurve.of(history)
    yield from _reward_falls(curve, window)
    if curve.outsized.any():
        yield from _reward_falls(curve.ordinary, window)


def _entropy_explosion(history: History, window: int) -> Iterator[Symptom]:
    """Detects a rise of the entropy. It is no alarm if the reward rises too, since the policy is then exploring."""
    curve = RewardCurve.of([line for line in history if "entropy" in line])
    _, rewards, _, _ = curve.in_units()
    for rise in _rises(_series(history, "entropy"), window):
        severity = (rise.recent - rise.low) / max(1.0, rise.low)
        pays = rewards[-window:].mean() > rewards[rise.low_steps].mean() + 1e-9 / curve.unit
        evidence = f"The entropy rose from {rise.low:.3g} to {rise.recent:.3g} nats."
        yield Symptom(min(severity, _SHORT_OF_ALARM) if pays else severity, evidence)


def _entropy_collapse(history: History, window: int) -> Iterator[Symptom]:
    """Detects a policy that is certain of poor answers. One that has solved its task may be certain."""
    entropy = _series(history, "entropy")
    curve = RewardCurve.of(history).ordinary
    lows, means, highs, _ = curve.in_units()
    reward = means[-window:].mean()
    best = highs.max()
    if len(entropy) > window and entropy[0] > 0 and reward < (lows.min() + best) / 2:
        unit = curve.unit
        start = entropy[0]
        recent = max(entropy[-window:].mean(), 1e-9)
        severity = math.log(start / recent) / math.log(start / min(_NO_ENTROPY, start / 10))
        agreeing = _series(history, "reward/zero_variance")[-window:].mean()
        yield Symptom(
            severity if agreeing >= 0.9 else min(severity, _SHORT_OF_ALARM),
            f"The entropy fell from {start:.3g} to {recent:.2g} nats, and {agreeing:.0%} of groups have equal rewards. "
            f"The reward is {reward * unit:.3g}, though samples have reached {best * unit:.3g}.",
        )


def _runaway_length(history: History, window: int) -> Iterator[Symptom]:
    """Detects a rise in the share of completions that are cut off."""
    history = _by_cohort(history)
    for rise in _rises(_series(history, "length/truncated"), window, _series(history, "length/truncated_error")):
        yield Symptom(
            (rise.recent - rise.low) / max(0.5, rise.noise_bound),
            f"The share of completions cut off at rollout.max_tokens rose from {rise.low:.0%} to {rise.recent:.0%}.",
            rise.steps,
        )


def _growing_mismatch(history: History, window: int) -> Iterator[Symptom]:
    """Detects a growing gap between the sampler's and the trainer's logprobs.

    The gap of samples from an older adapter is mostly what was learned since, and is left out.
    """
    gaps = _series([line for line in history if not line.get("staleness")], "mismatch/abs")
    for rise in _rises(gaps, window):
        evidence = (
            f"The gap between the sampler's and the trainer's logprobs grew from {rise.low:.2g} to {rise.recent:.2g}."
        )
        # The least of the last steps, as a few uncertain tokens can make one step's gap large.
        yield Symptom((gaps[-window:].min() - rise.low) / max(0.1, 2 * rise.low), evidence)


def _rising_loss(history: History, window: int) -> Iterator[Symptom]:
    """Detects an SFT loss that is far above its start. A rise from its best may be no more than harder rows."""
    losses = _series(history, "loss")
    if len(losses) > window:
        start = losses[: min(window, len(losses) - window)].mean()
        recent = losses[-window:].min()
        yield Symptom((recent - start) / max(1.0, start / 2), f"The loss rose from {start:.3g} to {recent:.3g}.")


def _not_finite(history: History, window: int) -> Iterator[Symptom]:
    if history[-1].get("not_finite"):
        yield Symptom(1.0, "The loss or its gradient was not finite, and the update was not applied.")


_DETECTORS = {
    NOT_FINITE: _not_finite,
    GROWING_MISMATCH: _growing_mismatch,
    REWARD_COLLAPSE: _reward_collapse,
    ENTROPY_EXPLOSION: _entropy_explosion,
    ENTROPY_COLLAPSE: _entropy_collapse,
    RUNAWAY_LENGTH: _runaway_length,
}
_SFT_DETECTORS = {NOT_FINITE: _not_finite, RISING_LOSS: _rising_loss}
KINDS = tuple(_DETECTORS | _SFT_DETECTORS)


def detect_symptoms(history: History, window: int, is_sft: bool = False) -> dict[str, Symptom]:
    """Returns the symptom of each kind of collapse as of the last step, with the most basic fault first."""
    return {
        kind: max([Symptom(), *detect(history, window)], key=lambda symptom: symptom.severity)
        for kind, detect in (_SFT_DETECTORS if is_sft else _DETECTORS).items()
    }
