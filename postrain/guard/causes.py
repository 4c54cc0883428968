"""The likely cause of a collapse, and the settings that should cure it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from statistics import mean
from typing import Any

from postrain.algo.recipe import importance_of, objective_of
from postrain.algo.reward_scale import HUGE, RewardCurve
from postrain.config import Config, OptimConfig
from postrain.guard import symptoms
from postrain.guard.symptoms import History, Symptom
from postrain.support.limits import is_own

_BLAMED_SHARE = 0.2
_BLAMED_SHARE_OF_BONUS = 0.02  # for rising entropy: unlike the reward's gradient, the bonus always points that way
_BLAMED_SHRINKAGE = 0.2
_CLEAR_KL_RISE = 0.1  # nats a token, beyond a doubling
_HOPELESS_LR = 1.0  # Adam moves each weight by about the learning rate
_NAMES = {"kl": "KL term", "entropy": "entropy bonus"}

Cause = tuple[str, dict[str, Any]]  # in words, and the overrides to try


@dataclass(frozen=True)
class Alarm:
    """A symptom that has reached a severity of 1, with all that is needed to look for its cause."""

    kind: str
    symptom: Symptom
    history: History  # up to the step that raised it
    suspects: History  # the steps whose updates came after the last healthy adapter
    config: Config


def _mean(lines: History, key: str) -> float:
    return mean(line.get(key, 0.0) for line in lines)


def _span(lines: History) -> str:
    first, last = (int(lines[end]["step"]) for end in (0, -1))
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _engine_rounding(alarm: Alarm) -> Cause | None:
    if alarm.kind != symptoms.GROWING_MISMATCH:
        return None
    cause = "the engines round differently."
    if not alarm.config.algo.routing_replay:
        cause += " If they choose different experts, algo.routing_replay=true helps."
    return cause, {"algo.importance.mode": "truncate"} if importance_of(alarm.config).mode == "none" else {}


def _reward_scale(alarm: Alarm) -> Cause | None:
    history = alarm.history
    scaled = objective_of(alarm.config).scale_advantages or is_own(alarm.config.algo.advantage)
    huge = list(compress(history, RewardCurve.of(history).outsized))
    if alarm.kind == symptoms.NOT_FINITE:
        blamed = [history[-1]] if not scaled and history[-1].get("reward/std", 0) > HUGE else []
    elif alarm.symptom.rescaled:
        blamed = huge
    else:
        blamed = [] if scaled else [line for line in huge if line["step"] >= alarm.suspects[0]["step"]]
    if not blamed:
        return None
    size = RewardCurve.of(blamed).sizes[0]
    cause = f"the reward's scale. Step {blamed[0]['step']:.0f} has a reward of magnitude {size:.2g}"
    if scaled:
        return f"{cause}, far beyond other steps'. Check the reward function against that step's samples.", {}
    return f"{cause}, which is too large for advantages that are not scaled.", {"algo.scale_advantages": True}


def _own_loss(alarm: Alarm) -> Cause | None:
    if alarm.kind != symptoms.NOT_FINITE or not is_own(loss := alarm.config.algo.loss):
        return None
    return f"algo.loss={loss}, on values that its trial did not have. Check it against this step's samples.", {}


def _left_the_base(alarm: Alarm) -> bool:
    """Returns whether the KL to the base has clearly risen over the suspect steps."""
    return alarm.history[-1].get("kl", 0.0) > 2 * abs(alarm.suspects[0].get("kl", 0.0)) + _CLEAR_KL_RISE


def _regularizer(alarm: Alarm) -> Cause | None:
    if alarm.kind == symptoms.ENTROPY_COLLAPSE:  # both terms raise the entropy of a policy that has none
        return None
    overflow = alarm.kind == symptoms.NOT_FINITE
    lines = alarm.history[-1:] if overflow else alarm.suspects  # an overflow comes from its own step's gradient
    # The KL term pulls toward the base. In a policy that has moved away, a large share is resistance and no cause.
    terms = ["entropy"] if _left_the_base(alarm) and not overflow else list(_NAMES)
    term = max(terms, key=lambda term: _mean(lines, f"grad_share/{term}"))
    share = _mean(lines, f"grad_share/{term}")
    spreading = term == "entropy" and alarm.kind in (symptoms.ENTROPY_EXPLOSION, symptoms.RUNAWAY_LENGTH)
    if share < (_BLAMED_SHARE_OF_BONUS if spreading else _BLAMED_SHARE):
        return None
    cause = f"the {_NAMES[term]}, which made {share:.0%} of the gradient in {_span(lines)}."
    if (agreeing := _mean(lines, "reward/zero_variance")) >= 0.5:
        cause += (
            f" Rewards were equal in {agreeing:.0%} of groups, so little else was left, and Adam scales even a "
            "small gradient to full-size steps."
        )
    return cause, {f"algo.{term}.coef": 0.0}


def _weight_decay(alarm: Alarm) -> Cause | None:
    shrinkage = sum(line["lr"] * line["coef/weight_decay"] for line in alarm.suspects)
    if shrinkage < _BLAMED_SHRINKAGE or alarm.config.optim.lr > _HOPELESS_LR:
        return None
    cause = f"weight decay: learning rate x decay adds up to {shrinkage:.2g} in {_span(alarm.suspects)}."
    return cause, {"optim.weight_decay": 0.0}


def _reward_for_length(alarm: Alarm) -> Cause | None:
    config = alarm.config
    if alarm.kind != symptoms.RUNAWAY_LENGTH or not (config.has_reward and config.teacher.reward_coef):
        return None
    if _mean(alarm.suspects[-1:], "reward/mean") < _mean(alarm.suspects, "reward/mean") - 1e-9:  # only a symptom
        return None
    overrides: dict[str, Any] = {}
    if not objective_of(config).overlong_tokens:
        overrides["algo.overlong_tokens"] = max(1, config.rollout.max_tokens // 2)
    # Under a smaller penalty than this, running to the limit could still pay.
    stake = max(line["reward/max"] for line in alarm.history) - min(line["reward/min"] for line in alarm.history)
    if config.algo.overlong_penalty < stake or not config.algo.overlong_penalty:
        overrides["algo.overlong_penalty"] = min(float(f"{2 * stake:.2g}"), sys.float_info.max) or 1.0
    return ("the reward favours long completions, or does not mind unfinished ones.", overrides) if overrides else None


def _learning_rate(alarm: Alarm) -> Cause:
    lr = alarm.config.optim.lr
    cause = f"steps that are too large: no regularizer accounts for the updates of {_span(alarm.suspects)}."
    return cause, {"optim.lr": lr / 2 if lr <= _HOPELESS_LR else OptimConfig.lr}


_CAUSES_IN_ORDER: tuple[Callable[[Alarm], Cause | None], ...] = (
    _engine_rounding,
    _reward_scale,
    _own_loss,
    _regularizer,
    _weight_decay,
    _reward_for_length,
)


def likely_cause(alarm: Alarm) -> Cause:
    """Returns the first cause that the metrics support, or else the learning rate."""
    return next(filter(None, (explain(alarm) for explain in _CAUSES_IN_ORDER)), None) or _learning_rate(alarm)
