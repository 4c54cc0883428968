"""From the signs of a collapse to a diagnosis: the evidence, the likely cause, and the override to try."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from postrain.algo import signs
from postrain.algo.recipe import importance_of, objective_of
from postrain.algo.signs import History
from postrain.config import Config, as_overrides

_HEALTHY_BELOW = 0.5  # of an alarm's severity
_BLAMED_SHARE = 0.2
_BLAMED_SHARE_OF_BONUS = 0.02  # for rising entropy: unlike the reward's gradient, the bonus always points that way
_BLAMED_SHRINKAGE = 0.2
_HUGE_REWARD = 1e6
_NAMES = {"kl": "KL term", "entropy": "entropy bonus"}


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    evidence: str
    cause: str
    overrides: dict[str, Any]  # empty if nothing is left to try
    healthy_version: int  # the last adapter from before the signs began

    def __str__(self) -> str:
        lines = [f"Guard: {self.kind.replace('_', ' ')} at step {self.step}.", self.evidence]
        lines += [f"Likely cause: {self.cause}", *[f"Try: {as_overrides(self.overrides)}"] * bool(self.overrides)]
        return "\n  ".join(lines)


def _severity(line: Any, kind: str) -> float:
    return line.get(f"guard/{kind}", 0.0)


def last_healthy_version(history: History, kind: str, window: int) -> int:
    """The newest adapter whose own samples, and those of the next steps, showed no sign of this kind of collapse."""
    for line in reversed(history):
        if _severity(line, kind) < _HEALTHY_BELOW:
            return max(0, int(line["step"] - line.get("staleness", 0)) - window)
    return 0


def _already_raised(earlier: History, kind: str) -> bool:
    for line in reversed(earlier):
        if not _HEALTHY_BELOW <= (severity := _severity(line, kind)) < 1:
            return severity >= 1
    return False


def examine(history: History, config: Config, repeat: bool = False) -> tuple[dict[str, float], list[Finding]]:
    """The severities to log with the last line, and the alarms: the new ones, or with `repeat` all."""
    found = signs.read_signals(history, config.guard.window)
    step, findings = int(history[-1]["step"]), []
    for kind, sign in found.items():
        if sign.severity >= 1 and (repeat or not _already_raised(history[:-1], kind)):
            before_signs = step - sign.steps - 1 - config.rollout.max_staleness
            healthy = max(0, min(last_healthy_version(history[:-1], kind, config.guard.window), before_signs))
            suspects = [line for line in history if healthy < line["step"] <= max(healthy + 1, step - 1)]
            findings.append(Finding(kind, step, sign.evidence, *_blame(kind, suspects, config), healthy))
    return {f"guard/{kind}": sign.severity for kind, sign in found.items()}, findings


def _blame(kind: str, suspects: History, config: Config) -> tuple[str, dict[str, Any]]:
    def mean(key: str) -> float:
        return fmean(line.get(key, 0.0) for line in suspects)

    if kind == signs.MISMATCH:
        cause = "the engines round differently."
        if not config.algo.routing_replay:
            cause += " If they choose different experts, algo.routing_replay=true helps."
        return cause, {"algo.importance.mode": "truncate"} if importance_of(config).mode == "none" else {}
    if kind == signs.NOT_FINITE and not objective_of(config).scale_advantages and mean("reward/std") > _HUGE_REWARD:
        return "rewards too large for advantages that are not scaled.", {"algo.scale_advantages": True}
    steps = f"steps {suspects[0]['step']:.0f} to {suspects[-1]['step']:.0f}"
    term = max(_NAMES, key=lambda term: mean(f"grad_share/{term}"))
    share, spreading = mean(f"grad_share/{term}"), kind in (signs.EXPLOSION, signs.LENGTH)
    enough = _BLAMED_SHARE_OF_BONUS if term == "entropy" and spreading else _BLAMED_SHARE
    if share >= enough and kind != signs.COLLAPSE:  # both terms raise the entropy of a policy that has none
        cause = f"the {_NAMES[term]}, which made {share:.0%} of the gradient in {steps}."
        if (agreeing := mean("reward/zero_variance")) >= 0.5:
            cause += (
                f" Rewards were equal in {agreeing:.0%} of groups, so little else was left, and Adam scales even a "
                "small gradient to full-size steps."
            )
        return cause, {f"algo.{term}.coef": 0.0}
    if (shrinkage := sum(line["lr"] * line["coef/weight_decay"] for line in suspects)) >= _BLAMED_SHRINKAGE:
        cause = f"weight decay: learning rate x decay adds up to {shrinkage:.2g} in {steps}."
        return cause, {"optim.weight_decay": 0.0}
    paid = suspects[-1]["reward/mean"] >= mean("reward/mean") - 1e-9  # or length is only a symptom
    if kind == signs.LENGTH and paid and not objective_of(config).overlong_tokens:
        cause = "the reward favours long completions, or does not mind unfinished ones."
        return cause, {"algo.overlong_tokens": max(1, config.rollout.max_tokens // 2)}
    cause = f"steps that are too large: no regularizer accounts for the updates of {steps}."
    return cause, {"optim.lr": config.optim.lr / 2}
