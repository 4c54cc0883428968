"""What a job learns with beside its data and rewards: the user's own objective, and a teacher."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from postrain.adapter.peft import WEIGHTS_FILE, AdapterFile
from postrain.adapter.spec import AdapterSpec
from postrain.algo.recipe import importance_of
from postrain.cluster.trainers import TrainerGroup
from postrain.config import Config, flattened
from postrain.errors import PostrainError
from postrain.models import read_architecture
from postrain.monitor.console import say
from postrain.orchestrator.model_info import ModelInfo
from postrain.orchestrator.resume import Origin, checkpoint_of
from postrain.orchestrator.warm_start import warn_of_another_base
from postrain.store.checkpoints import DIGESTS_FILE, file_checksum, is_checkpoint, read_manifest
from postrain.store.frozen_adapters import TEACHER, FrozenAdapter, adapter_folder, stored_settings
from postrain.support.limits import is_own
from postrain.support.tensor_files import verify_tensors
from postrain.tasks.own_objective.advantage import OwnAdvantage
from postrain.tasks.own_objective.loss import OwnLoss
from postrain.tasks.task import Task
from postrain.tasks.teacher_server import TeacherServer

_PROBE_SIZE = 0.3
_FOR_RL = ("algo.", "rollout.group_size", "rollout.temperature", "rollout.max_staleness", "rollout.carry_over")
_FOR_GENERATING = ("reward.", "judge.", "eval.temperature", "rollout.top_p")


@dataclass(frozen=True)
class ObjectiveParts:
    """Each part is None unless the config asks for it. `ObjectiveParts.of` checks them all without the engines."""

    own_advantage: OwnAdvantage | None = None
    own_loss: OwnLoss | None = None
    teacher_server: TeacherServer | None = None
    teacher_adapter: FrozenAdapter | None = None
    teacher_origin: Origin | None = None  # whose base must be the run's

    @classmethod
    def of(cls, config: Config, model: ModelInfo, task: Task) -> Self:
        teacher = config.teacher
        if config.is_sft and config.run.steps and (unused := _unused_by_sft(config)):
            say(f"SFT does not use {', '.join(unused)}.")
        return cls(
            _own_advantage(config, task) if is_own(config.algo.advantage) else None,
            _own_loss(config) if is_own(config.algo.loss) else None,
            TeacherServer(teacher, task.tokenizer, config.rollout.max_length) if teacher.url else None,
            *(_teacher_adapter(teacher.adapter, config, model) if teacher.adapter else ()),
        )

    def reset(self, trainers: TrainerGroup, config: Config) -> None:
        """Starts the trainer afresh, with the loss and the teacher."""
        trainers.reset(config, self.own_loss)
        if self.teacher_adapter:
            trainers.load_frozen(TEACHER, self.teacher_adapter)

    @cached_property
    def teacher_fingerprint(self) -> str | None:
        """Tells the versions of a teacher's adapter apart, as when its own run has gone on."""
        if not (self.teacher_adapter and isinstance(folder := self.teacher_adapter.source, Path)):
            return None
        return file_checksum(folder / (DIGESTS_FILE if is_checkpoint(folder) else WEIGHTS_FILE))


def _unused_by_sft(config: Config) -> list[str]:
    """Returns the settings for RL that are not at their defaults, as those of an experiment often are."""
    prefixes = _FOR_RL + (() if config.generates else _FOR_GENERATING)
    defaults = flattened(Config())
    settings = flattened(config).items()
    return [
        key for key, value in settings if key.startswith(prefixes) and key != "algo.loss" and value != defaults[key]
    ]


def _own_advantage(config: Config, task: Task) -> OwnAdvantage:
    """The trial has an import of its own, so that a function which keeps a baseline never sees made-up rewards."""
    (prompt,) = task.prompts.draw(0, 1).prompts
    OwnAdvantage(config.algo.advantage).check(config.rollout.group_size, task.reward.labels, prompt)
    return OwnAdvantage(config.algo.advantage)


def _own_loss(config: Config) -> OwnLoss:
    loss = OwnLoss(config.algo.loss)
    loss.check(config.rollout.max_tokens)
    if config.trainer.skip_zero_advantage and not loss.needs_advantages:
        say("algo.loss is not 0 where the advantage is, so the trainer skips no sample.")
    if loss.asks_for("rollout_logprobs") and (mode := importance_of(config).mode) != "none":
        say(
            f"Warning: postrain multiplies algo.loss by importance weights ({mode}). If it corrects for the sampler "
            "itself, set algo.importance.mode=none."
        )
    return loss


def _teacher_adapter(name: str, config: Config, model: ModelInfo) -> tuple[FrozenAdapter, Origin | None]:
    """Checks the teacher. A rehearsal lacks some of its layers, and so gets a random adapter of its size instead."""
    is_rehearsal = config.run.rehearsal
    architecture = read_architecture(model.folder) if is_rehearsal else model.architecture
    try:
        folder = adapter_folder(name)
        lora = stored_settings(folder, architecture)
        spec = AdapterSpec(architecture, lora)
        origin = Origin(folder, read_manifest(folder) if is_checkpoint(folder) else None)
        if origin.manifest is None:
            if config.checks.weights:
                verify_tensors(folder / WEIGHTS_FILE)
            (adapter := AdapterFile(folder, spec)).require_finite()
            warn_of_another_base(adapter.options, config.model.path)
    except PostrainError as error:
        error.add_note("That is about teacher.adapter, which must be an adapter on the same base.")
        raise
    if is_rehearsal:
        return FrozenAdapter((spec.targets[0], _PROBE_SIZE), lora), None
    return FrozenAdapter(folder, lora), checkpoint_of(origin)
