"""The numbers that one step learns with: the objective's parts, and each scheduled value."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from postrain.config import Config, ImportanceConfig, ScheduleConfig


@dataclass(frozen=True)
class Objective:
    """The parts in which GRPO, DAPO, Dr. GRPO, GSPO and CISPO differ. The defaults are GRPO's.

    Attributes:
        ratio: New over old probability for each `token`, or its geometric mean over each `sequence`.
        surrogate: `clip` as in PPO, or `cap`, which bounds the weight and keeps every token's gradient.
        clip_low: The ratio's lower bound is 1 - `clip_low`.
        clip_high: Its upper bound is 1 + `clip_high`.
        normalize: Average over all `tokens`, over each of the `sequences` first, or divide by a `constant`.
        scale_advantages: Whether advantages are divided by their group's standard deviation.
        resample: The most further rounds of sampling that replace groups of equal rewards (dynamic sampling).
        overlong_tokens: The last tokens before `rollout.max_tokens` over which a length penalty rises.
    """

    ratio: str = "token"
    surrogate: str = "clip"
    clip_low: float = 0.2
    clip_high: float = 0.2
    normalize: str = "tokens"
    scale_advantages: bool = True
    resample: int = 0
    overlong_tokens: int = 0


def objective_of(config: Config) -> Objective:
    """Returns the preset that `algo.loss` names, or else GRPO's, with the parts that the config sets itself."""
    named = {
        "dapo": Objective(clip_high=0.28, resample=3, overlong_tokens=config.rollout.max_tokens // 5),
        "dr_grpo": Objective(normalize="constant", scale_advantages=False),
        "gspo": Objective(ratio="sequence", clip_low=3e-4, clip_high=4e-4, normalize="sequences"),
        "cispo": Objective(surrogate="cap", clip_low=1.0, clip_high=4.0),
    }.get(config.algo.loss, Objective())
    parts: dict[str, Any] = {part.name: getattr(config.algo, part.name) for part in fields(Objective)}
    return replace(named, **{name: value for name, value in parts.items() if value is not None})


def importance_of(config: Config) -> ImportanceConfig:
    """Returns `algo.importance`, with the mode `auto` replaced by what it means for this run."""
    importance = config.algo.importance
    automatic = "truncate" if config.rollout.staleness_bound else "none"
    return replace(importance, mode=automatic) if importance.mode == "auto" else importance


def scheduled(schedule: ScheduleConfig, step: int, steps: int) -> float:
    """Returns a schedule's factor at `step`, counted from 1, in a run of `steps`.

    It is 1 at the end of the warm-up, and the floor once `end` has passed.

    >>> [scheduled(ScheduleConfig(warmup=2, decay="linear"), step, steps=4) for step in (1, 2, 3, 4)]
    [0.5, 1.0, 1.0, 0.5]
    """
    if step <= schedule.warmup:
        return step / schedule.warmup
    if schedule.decay == "none":
        return 1.0
    length = (steps if schedule.end is None else schedule.end) - schedule.warmup
    done = min(1.0, (step - 1 - schedule.warmup) / max(1, length))
    left = 1 - done if schedule.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return schedule.floor + (1 - schedule.floor) * left


@dataclass(frozen=True)
class Recipe:
    """Everything that one step learns with, after presets and schedules are applied. `Recipe.at` makes it.

    `kl_in_loss`, `kl_in_reward`, `entropy` and `teacher` are coefficients. At most one of the first two is above 0.
    """

    objective: Objective
    importance: ImportanceConfig
    lr: float
    weight_decay: float
    kl_in_loss: float
    kl_in_reward: float
    kl_estimator: str
    entropy: float
    teacher: float
    is_sft: bool

    @classmethod
    def at(cls, config: Config, step: int) -> "Recipe":
        """Returns the recipe of `step`, counted from 1."""
        algo = config.algo
        optim = config.optim
        steps = config.run.steps
        kl = algo.kl.coef * scheduled(algo.kl.schedule, step, steps)
        return cls(
            objective=objective_of(config),
            importance=importance_of(config),
            lr=optim.lr * scheduled(optim.schedule, step, steps),
            weight_decay=optim.weight_decay * scheduled(optim.weight_decay_schedule, step, steps),
            kl_in_loss=kl if algo.kl.place == "loss" else 0.0,
            kl_in_reward=kl if algo.kl.place == "reward" else 0.0,
            kl_estimator=algo.kl.estimator,
            entropy=algo.entropy.coef * scheduled(algo.entropy.schedule, step, steps),
            teacher=config.teacher.coef if config.teacher.is_set else 0.0,
            is_sft=config.is_sft,
        )

    def metrics(self) -> dict[str, float]:
        """Returns the scheduled values under the names that they are logged with."""
        coefs = {"kl": self.kl_in_loss + self.kl_in_reward, "entropy": self.entropy, "weight_decay": self.weight_decay}
        return {"lr": self.lr} | {f"coef/{name}": value for name, value in coefs.items()}
