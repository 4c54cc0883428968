"""Refuses settings that are wrong whatever the model."""

import math
import re
from functools import partial

from postrain.config import Config, listed, value_of
from postrain.errors import PostrainError, suggest

_SCHEDULES = ("optim.schedule", "optim.weight_decay_schedule", "algo.kl.schedule", "algo.entropy.schedule")
_CHOICES = {
    "model.dtype": ("bfloat16", "float32"),
    "lora.expert_layout": ("per_expert", "shared_outer"),
    "algo.loss": ("grpo", "dapo", "dr_grpo", "gspo", "cispo"),
    "algo.ratio": ("token", "sequence"),
    "algo.surrogate": ("clip", "cap"),
    "algo.normalize": ("tokens", "sequences", "constant"),
    "algo.kl.estimator": ("k1", "k2", "k3"),
    "algo.kl.place": ("loss", "reward"),
    "algo.importance.mode": ("auto", "none", "truncate", "mask"),
    "algo.importance.level": ("token", "sequence"),
    "guard.action": ("warn", "stop", "rollback"),
    **{f"{schedule}.decay": ("none", "linear", "cosine") for schedule in _SCHEDULES},
    "data.too_long": ("drop", "refuse"),
    "cluster.device": ("auto", "cpu", "cuda"),
    "cluster.sync": ("auto", "object_store", "collective"),
}
_AT_LEAST = {
    "run.steps": 0,
    "run.seed": 0,
    "lora.rank": 1,
    "trainer.workers": 1,
    "trainer.ep": 1,
    "trainer.tp": 1,
    "trainer.pp": 1,
    "trainer.micro_batch_tokens": 1,
    "trainer.logit_chunk_tokens": 1,
    "rollout.workers": 1,
    "rollout.tp": 1,
    "rollout.batch_tokens": 1,
    "rollout.prompts_per_step": 1,
    "rollout.group_size": 2,  # an advantage compares a sample with the rest of its group
    "rollout.max_prompt_tokens": 1,
    "rollout.max_tokens": 1,
    "rollout.max_sequences": 1,
    "rollout.max_staleness": 0,
    "rollout.temperature": 0.01,  # vLLM raises anything lower to this
    "data.generator_size": 1,
    "reward.workers": 1,
    "reward.max_failures": 0,
    "reward.timeout_s": 0.01,
    "env.max_turns": 1,
    "env.timeout_s": 0.01,
    "eval.every": 0,
    "eval.size": 0,
    "eval.temperature": 0,
    "optim.lr": 0,
    "optim.weight_decay": 0,
    "algo.clip_low": 0,
    "algo.clip_high": 0,
    "algo.resample": 0,
    "algo.overlong_tokens": 0,
    "algo.overlong_penalty": 0,
    "algo.minibatches": 1,
    "algo.epochs": 1,
    "algo.importance.low": 0,
    "algo.importance.high": 1,
    "guard.window": 1,
    "guard.tries": 0,
    **{f"{schedule}.{key}": 0 for schedule in _SCHEDULES for key in ("warmup", "end", "floor")},
    "algo.kl.coef": 0,
    "algo.entropy.coef": 0,
    "checkpoint.every": 0,
    "checkpoint.keep": 0,
    "cluster.wait_s": 1,
    "cluster.timeout_s": 1,
    "cluster.silence_s": 3,
    "cluster.restarts": 0,
    "memory.gpus_per_node": 1,
}
_POSITIVE = (
    "memory.host_gb",
    "model.layers",
    "lora.alpha",
    "rollout.top_p",
    "rollout.kv_cache_gb",
    "optim.eps",
    "optim.max_grad_norm",
)
_NAMES = ("run.dir", "model.path", "lora.init_from")
_AT_MOST = {
    "lora.rank": 512,
    "rollout.top_p": 1,
    "reward.max_failures": 1,
    "algo.clip_low": 1,
    "algo.importance.low": 1,
    **{f"{schedule}.floor": 1 for schedule in _SCHEDULES},
}


def validate(config: Config) -> None:
    get = partial(value_of, config)
    for key, choices in _CHOICES.items():
        if get(key) not in (*choices, None):
            raise PostrainError(f"{key}={get(key)} is not supported. {suggest(get(key), choices)}")
    for key, least in _AT_LEAST.items():
        if get(key) is not None and not least <= get(key) < math.inf:
            raise PostrainError(f"{key}={get(key)} must be a finite number of at least {least}.")
    for key in _POSITIVE:
        if get(key) is not None and not get(key) > 0:
            raise PostrainError(f"{key}={get(key)} must be above 0.")
        if get(key) == math.inf and key != "optim.max_grad_norm":  # for which it means no clipping
            raise PostrainError(f"{key}={get(key)} must be finite.")
    for key in _NAMES:
        if get(key) is not None and not get(key).strip():
            raise PostrainError(f"{key} is empty. If a shell variable stands there, it is not set.")
    for key, most in _AT_MOST.items():
        if get(key) is not None and get(key) > most:
            raise PostrainError(f"{key}={get(key)} must be at most {most}.")
    if len(config.optim.betas) != 2 or not all(0 <= beta < 1 for beta in config.optim.betas):
        raise PostrainError(f"optim.betas={config.optim.betas} must be two numbers from 0 to below 1.")
    if config.cluster.offload and not config.cluster.colocate:
        raise PostrainError("cluster.offload=true needs cluster.colocate=true: on separate GPUs nothing has to move.")
    if config.rollout.max_staleness and config.cluster.colocate:
        raise PostrainError("rollout.max_staleness needs cluster.colocate=false: both sides then compute at once.")
    if not config.lora.refuse_unserved and not config.checks.serving:
        raise PostrainError("lora.refuse_unserved=false needs checks.serving=true, or a target could go unserved.")
    if config.rollout.batch_tokens < config.rollout.max_sequences:
        raise PostrainError("rollout.batch_tokens must be at least rollout.max_sequences.")
    if config.algo.minibatches > config.rollout.prompts_per_step:
        raise PostrainError("algo.minibatches must be at most rollout.prompts_per_step, as groups stay whole.")
    if (config.algo.overlong_tokens or 0) > config.rollout.max_tokens:
        raise PostrainError("algo.overlong_tokens must be at most rollout.max_tokens.")
    _validate_task(config)
    for name in _SCHEDULES:
        schedule = get(name)
        if schedule.decay == "none" and (schedule.end is not None or schedule.floor):
            raise PostrainError(f"{name}.end and .floor need {name}.decay=linear or cosine.")
        if schedule.decay != "none" and schedule.warmup >= (config.run.steps if schedule.end is None else schedule.end):
            raise PostrainError(f"{name}.warmup must be below {name}.end, which is run.steps unless set.")


def _validate_task(config: Config) -> None:
    data = config.data
    reward = config.reward
    if not listed(data.train):
        raise PostrainError("data.train is empty.")
    if not listed(reward.fn) and not config.env.cls:
        raise PostrainError("reward.fn may be empty only where env.cls gives the rewards.")
    for key, names, weights in (("data", "train", data.weights), ("reward", "fn", reward.weights)):
        count = len(listed(value_of(config, f"{key}.{names}")))
        if weights is not None and (len(weights) != count or not all(map(math.isfinite, weights))):
            raise PostrainError(f"{key}.weights must be {count} finite numbers, one for each of {key}.{names}.")
    if data.weights and min(data.weights) <= 0:
        raise PostrainError("data.weights must all be above 0.")
    may_wrap_regex = reward.pattern and any(".py:" in name for name in listed(reward.fn))
    if ("regex" in listed(reward.fn)) != bool(reward.pattern) and not may_wrap_regex:
        raise PostrainError("reward.fn=regex and reward.pattern need each other.")
    try:
        re.compile(reward.pattern or "")
    except re.error as error:
        raise PostrainError(f"reward.pattern is not a regular expression: {error}.") from None
