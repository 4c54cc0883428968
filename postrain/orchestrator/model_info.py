"""A run's model, as far as it is known without loading it."""

import copy
from dataclasses import replace
from pathlib import Path

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config, as_overrides, changed, without_sampler
from postrain.errors import PostrainError
from postrain.memory.advice import remedies
from postrain.memory.footprint import ModelFootprint
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan, plan_of
from postrain.memory.share_base import require_sharing
from postrain.memory.table import verdict
from postrain.models import folders, read_architecture
from postrain.models.architecture import constants
from postrain.models.expected_formats import expected_formats
from postrain.models.kernels import require_gpu_kernels
from postrain.models.layout import check_layouts, rehearsal_layers, rollout_fault
from postrain.models.weights import BaseWeights, has_weights
from postrain.store.checkpoints import Manifest
from postrain.store.run_folder import folder_of

_REHEARSAL_STEPS = 2
_REHEARSAL_EVAL_SIZE = 8


class ModelInfo:
    """What the driver knows of a run's model before any engine starts.

    Making one reads the model's config, and its tensor headers if they are on this machine. It refuses LoRA targets,
    layouts and lengths that the model does not allow. No weights are downloaded until `fetch`.
    For a rehearsal, `run_config` is the config cut down to a few layers and steps. `config` is that as the engines are
    planned and started with it, which for most SFT runs is without a sampler.
    """

    def __init__(self, config: Config) -> None:
        self.folder = folders.locate(config.model.path, weights=False)
        self.run_config = config = _rehearsal(config, self.folder) if config.run.rehearsal else config
        self.config = config = config if config.generates else without_sampler(config)
        self.architecture = read_architecture(self.folder, config.model.layers)
        self.spec = AdapterSpec(self.architecture, config.lora)
        check_layouts(self.architecture, config)
        if config.rollout.max_length > self.architecture.max_positions:
            raise PostrainError(
                f"rollout.max_prompt_tokens + rollout.max_tokens is {config.rollout.max_length}, "
                f"but the model has {self.architecture.max_positions} positions."
            )
        present = has_weights(self.folder, config.model.layers)
        self.base = BaseWeights(self.folder, config.model.layers) if present else None

    def plan(self, hardware: Hardware) -> tuple[Plan, str]:
        """Returns the run's memory plan on this hardware, and a verdict for the user on whether it fits."""
        model = self.footprint(hardware)
        plan = plan_of(model, hardware)
        is_training = self.config.trainer.workers > 0  # the remedies are for layouts with a trainer
        return plan, verdict(plan, remedies(model, hardware) if plan.faults() and is_training else [])

    def fall_back_to_tp(self, hardware: Hardware) -> str | None:
        """Makes a preset `rollout.dp` tensor parallelism, on the same devices, if only that fits. Returns a notice.

        Every data-parallel rank holds all weights but the experts, for which a user's settings may leave no room.
        """
        rollout = self.config.rollout
        hardware = replace(hardware, host_bytes=None)  # which both layouts need alike
        if rollout.dp != rollout.preset_dp or not plan_of(model := self.footprint(hardware), hardware).faults():
            return None
        change = {"rollout.tp": rollout.ranks, "rollout.dp": 1}
        other = changed(self.config, change)
        if rollout_fault(self.architecture, other.rollout) or plan_of(model.with_layout(other), hardware).faults():
            return None
        rollout.tp = other.rollout.tp
        rollout.dp = 1
        return f"The experiment's rollout.dp={rollout.preset_dp} does not fit, so the run uses {as_overrides(change)}."

    def footprint(self, hardware: Hardware) -> ModelFootprint:
        """Returns the sizes of the run's state, and refuses a run that this hardware or layout cannot do."""
        if hardware.gpu:
            require_gpu_kernels(self.config, self.architecture)
        formats = expected_formats(self.folder, self.architecture, self.base, self.config.model.quantize)
        require_sharing(self.config, self.architecture, formats)
        return ModelFootprint(self.config, self.architecture, formats, hardware.gpu is not None)

    def fetch(self) -> BaseWeights:
        """Downloads, verifies and quantizes what is missing, and returns the weights that the engines will load."""
        model = self.config.model
        layers = None if model.quantize else model.layers
        verify = self.config.checks.weights
        folder = folders.locate(model.path, layers=layers)
        if verify:
            folders.verify_weights(folder, layers)
        if model.quantize:
            folder = folders.quantized_copy(folder)
            if verify:
                folders.verify_weights(folder, model.layers)
        if self.base is None or self.base.folder != folder:
            self.base = BaseWeights(folder, model.layers)
        return self.base

    def constants(self) -> dict[str, float]:
        """Returns the numbers from config.json that decide what the weights compute."""
        return {name: value for name, value in constants(self.architecture).items() if name != "max_positions"}

    def require_base_of(self, checkpoint: Path, manifest: Manifest, fingerprint: str) -> None:
        """Refuses a checkpoint that was trained on another base than this one, whose `fingerprint` is given."""
        ours = self.constants()
        theirs = manifest.base_constants
        other = [f" Its {name} was {value}." for name, value in theirs.items() if ours.get(name, value) != value]
        if other or manifest.base_fingerprint != fingerprint:
            raise PostrainError(
                f"{checkpoint} was trained on another base model than {self.config.model.path} as it is now set up."
                f"{''.join(other[:1])} Restore model.path, model.quantize and model.layers, or warm-start a new run "
                "from its adapter folder."
            )


def _rehearsal(recipe: Config, model_folder: Path) -> Config:
    config = copy.deepcopy(recipe)
    config.model.layers = config.model.layers or rehearsal_layers(read_architecture(model_folder), config.trainer.pp)
    config.run.steps = min(config.run.steps, _REHEARSAL_STEPS)
    config.run.dir = str(folder_of(recipe).path)
    config.eval.size = min(config.eval.size, _REHEARSAL_EVAL_SIZE)
    config.guard.action = "warn"
    config.wandb.project = None
    config.lora.init_from = None  # it has layers that the rehearsal lacks
    return config
