"""Refuses settings that SFT, distillation or the user's own objective would leave without effect."""

from postrain.algo.recipe import objective_of
from postrain.config import Config, TeacherConfig, is_changed
from postrain.errors import PostrainError
from postrain.support.limits import is_own

_NOT_FOR_SFT = {
    "algo.advantage": "it has no rewards to compare",
    "algo.kl.coef": "the KL term is estimated on the policy's own samples",
    "algo.entropy.coef": "its loss is the cross-entropy alone",
    "algo.epochs": "it makes one update a step. For more passes over the data, raise run.steps",
    "algo.minibatches": "it makes one update a step. For smaller updates, lower rollout.prompts_per_step",
    "algo.normalize": "its loss is the mean over the trained tokens",
    "teacher.adapter": "a teacher scores the policy's own samples",
    "teacher.url": "a teacher scores the policy's own samples",
}
_PARTS_OF_THE_LOSS = ("algo.ratio", "algo.surrogate", "algo.clip_low", "algo.clip_high")
_FOR_A_SERVER = ("teacher.model", "teacher.key_variable", "teacher.patience_s")


def validate_objective(config: Config) -> None:
    algo = config.algo
    if config.is_sft:
        _validate_sft(config)
    elif config.data.completion_column:
        raise PostrainError("data.completion_column needs algo.loss=sft.")
    if is_own(algo.loss) and (parts := [key for key in _PARTS_OF_THE_LOSS if is_changed(config, key)]):
        fix = " ".join(f"{key}=null" for key in parts)
        raise PostrainError(f"{parts[0]} is a part of the built-in loss, which algo.loss replaces. Set {fix}.")
    if is_own(algo.advantage) and algo.scale_advantages is not None:
        raise PostrainError("algo.scale_advantages is a part of the built-in algo.advantage. Set it to null.")
    _validate_teacher(config)


def _validate_sft(config: Config) -> None:
    for key, reason in _NOT_FOR_SFT.items():
        if is_changed(config, key):
            raise PostrainError(f"algo.loss=sft cannot use {key}: {reason}.")
    if config.env.reads_rows:
        raise PostrainError("algo.loss=sft trains on the rows as they are. Set env.cls and env.agent to null.")


def _validate_teacher(config: Config) -> None:
    teacher = config.teacher
    if not teacher.is_set:
        if teacher != TeacherConfig():
            raise PostrainError("The settings in teacher.* need teacher.adapter or teacher.url.")
        return
    if teacher.adapter and teacher.url:
        raise PostrainError("teacher.adapter and teacher.url are two teachers. Set one of them to null.")
    if teacher.adapter and (keys := [key for key in _FOR_A_SERVER if is_changed(config, key)]):
        raise PostrainError(f"{keys[0]} needs teacher.url.")
    if teacher.url and (config.rollout.temperature, config.rollout.top_p) != (1, 1):
        raise PostrainError(
            "A server scores tokens at temperature 1 and over the whole vocabulary. "
            "With teacher.url, set rollout.temperature=1 rollout.top_p=1."
        )
    if teacher.reward_coef and config.has_reward:
        return
    objective = objective_of(config)
    if objective.resample or objective.overlong_tokens:
        raise PostrainError("Without a reward to train on, set algo.resample=0 algo.overlong_tokens=0.")
    if is_own(config.algo.advantage) or (config.algo.kl.coef and config.algo.kl.place == "reward"):
        raise PostrainError(
            "algo.advantage and algo.kl.place=reward need a reward.fn, and teacher.reward_coef above 0."
        )
