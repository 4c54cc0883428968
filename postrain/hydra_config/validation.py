"""Refuses settings that are wrong whatever the model.

The limits of a single key stand beside its field in `postrain.config`. The rules here are for lists and for keys that
depend on each other.
"""

import math
import re

from postrain.config import Config, JudgeConfig, TeacherConfig, is_changed, listed, value_of
from postrain.errors import PostrainError
from postrain.hydra_config.objective_rules import validate_objective
from postrain.support.limits import check_limits, is_own

_SCHEDULES = ("optim.schedule", "optim.weight_decay_schedule", "algo.kl.schedule", "algo.entropy.schedule")
_LOWER_IS_BETTER = re.compile(r"(eval/((?!rewards/)[^/]+/)?)?loss|teacher/kl")
_KEYS_OF_SOME_EPISODES = {
    "concurrency": ("cls", "tools", "agent"),
    "tool_parser": ("tools", "agent"),
    "reasoning_parser": ("tools", "agent"),
    "host": ("agent",),
    "port": ("agent",),
}


def validate(config: Config) -> None:
    """Raises a `PostrainError` for the first setting that is outside its limits or that contradicts another."""
    check_limits(config)
    if len(config.optim.betas) != 2 or not all(0 <= beta < 1 for beta in config.optim.betas):
        raise PostrainError(f"optim.betas={config.optim.betas} must be two numbers from 0 to below 1.")
    if config.cluster.offload and not config.cluster.colocate:
        raise PostrainError("cluster.offload=true needs cluster.colocate=true: on separate GPUs nothing has to move.")
    _validate_staleness(config)
    if not config.lora.refuse_unserved and not config.checks.serving:
        raise PostrainError("lora.refuse_unserved=false needs checks.serving=true, or a target could go unserved.")
    if config.checkpoint.best_is != "max" and not config.checkpoint.best:
        raise PostrainError("checkpoint.best_is needs a metric in checkpoint.best.")
    if config.checkpoint.best_is == "max" and _LOWER_IS_BETTER.fullmatch(best := config.checkpoint.best or ""):
        raise PostrainError(f"checkpoint.best={best} would keep the worst checkpoint. Add checkpoint.best_is=min.")
    if config.rollout.batch_tokens < config.rollout.max_sequences:
        raise PostrainError("rollout.batch_tokens must be at least rollout.max_sequences.")
    if config.algo.minibatches > config.rollout.prompts_per_step:
        raise PostrainError("algo.minibatches must be at most rollout.prompts_per_step, as groups stay whole.")
    if (config.algo.overlong_tokens or 0) > config.rollout.max_tokens:
        raise PostrainError("algo.overlong_tokens must be at most rollout.max_tokens.")
    validate_objective(config)
    _validate_task(config)
    _validate_episodes(config)
    _validate_judge(config)
    if config.teacher.url:
        _validate_server("teacher", config.teacher)
    _validate_schedules(config)


def _validate_staleness(config: Config) -> None:
    rollout = config.rollout
    if rollout.max_staleness and config.cluster.colocate:
        advice = " The bound for carry-over is rollout.carry_over_steps." * rollout.carry_over
        raise PostrainError(
            f"rollout.max_staleness needs cluster.colocate=false: both sides then compute at once.{advice}"
        )
    for key in ("carry_over_groups", "carry_over_steps"):
        if is_changed(config, f"rollout.{key}") and not rollout.carry_over:
            raise PostrainError(f"rollout.{key} needs rollout.carry_over=true.")
    if rollout.carry_over and rollout.max_staleness and config.env.concurrency and config.eval.size:
        raise PostrainError(
            "With both rollout.carry_over and rollout.max_staleness, an evaluation would exceed env.concurrency. "
            "Switch one of them off, or set eval.size=0."
        )
    if rollout.extra_groups > rollout.prompts_per_step:
        raise PostrainError(
            "rollout.carry_over_groups must be at most rollout.prompts_per_step, so that one step can take them all."
        )


def _validate_schedules(config: Config) -> None:
    for name in _SCHEDULES:
        schedule = value_of(config, name)
        if schedule.decay == "none" and (schedule.end is not None or schedule.floor):
            raise PostrainError(f"{name}.end and .floor need {name}.decay=linear or cosine.")
        if schedule.decay != "none" and schedule.warmup >= (config.run.steps if schedule.end is None else schedule.end):
            raise PostrainError(f"{name}.warmup must be below {name}.end, which is run.steps unless set.")


def _validate_task(config: Config) -> None:
    data = config.data
    reward = config.reward
    if not listed(data.train):
        raise PostrainError("data.train is empty.")
    if config.generates and not config.has_reward and not config.teacher.is_set:
        raise PostrainError(
            "reward.fn may be empty only where env.cls or env.agent gives the rewards, with a teacher, or in SFT "
            "without eval.generate."
        )
    for key, names, weights in (("data", "train", data.weights), ("reward", "fn", reward.weights)):
        count = len(listed(value_of(config, f"{key}.{names}")))
        if weights is not None and (len(weights) != count or not all(map(math.isfinite, weights))):
            raise PostrainError(f"{key}.weights must be {count} finite numbers, one for each of {key}.{names}.")
    if data.weights and min(data.weights) <= 0:
        raise PostrainError("data.weights must all be above 0.")
    may_wrap_regex = reward.pattern and any(map(is_own, listed(reward.fn)))
    if ("regex" in listed(reward.fn)) != bool(reward.pattern) and not may_wrap_regex:
        raise PostrainError("reward.fn=regex and reward.pattern need each other.")
    try:
        re.compile(reward.pattern or "")
    except re.error as error:
        raise PostrainError(f"reward.pattern is not a regular expression: {error}.") from None


def _validate_episodes(config: Config) -> None:
    env = config.env
    kinds = [name for name in ("cls", "tools", "agent") if getattr(env, name)]
    if len(kinds) > 1:
        raise PostrainError(f"env.{kinds[0]} and env.{kinds[1]} are two kinds of episode. Set one of them to null.")
    for key, users in _KEYS_OF_SOME_EPISODES.items():
        if is_changed(config, f"env.{key}") and not set(kinds) & set(users):
            raise PostrainError(f"env.{key} needs {' or '.join(f'env.{user}' for user in users)}.")


def _validate_server(section: str, server: JudgeConfig | TeacherConfig) -> None:
    if not re.match(r"https?://[^/]", server.url or ""):
        raise PostrainError(f"{section}.url must be the server's base URL, such as http://127.0.0.1:8000/v1.")
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", server.key_variable):  # the message must not repeat a key
        raise PostrainError(
            f"{section}.key_variable must name an environment variable, in capitals, and not hold the key."
        )


def _validate_judge(config: Config) -> None:
    judge = config.judge
    if "judge" not in listed(config.reward.fn):
        if judge != JudgeConfig():
            raise PostrainError("The settings in judge.* need judge among reward.fn.")
        return
    if missing := [key for key in ("url", "model", "rubric") if getattr(judge, key) is None]:
        raise PostrainError(f"reward.fn=judge needs judge.{missing[0]}.")
    _validate_server("judge", judge)
    if taken := judge.request.keys() & {"model", "messages", "stream", "n"}:
        raise PostrainError(f"judge.request cannot set {min(taken)}, which postrain itself decides.")
