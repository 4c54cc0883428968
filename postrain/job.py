"""Everything about a run that can be checked before a weight is loaded."""

import copy
from dataclasses import dataclass
from pathlib import Path

from postrain.adapter.peft import AdapterFile
from postrain.adapter.spec import AdapterSpec
from postrain.config import Config, as_overrides, changed
from postrain.errors import PostrainError
from postrain.memory.advice import remedies
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan, make_plan
from postrain.memory.table import verdict
from postrain.models import read_architecture, store
from postrain.models.layout import check_layouts, rehearsal_layers
from postrain.models.storage import packed_weights
from postrain.models.weights import BaseWeights, has_weights
from postrain.tasks.task import Task
from postrain.tracking.checkpoints import Manifest, Progress, is_checkpoint, read_manifest, remove_checkpoint
from postrain.tracking.console import say
from postrain.tracking.events import kept_overrides, read_events
from postrain.tracking.run_folder import RunFolder

_REHEARSAL_STEPS, _REHEARSAL_EVAL_SIZE = 2, 8
_CHECKED_PROMPTS = 10_000


class Blueprint:
    """The model as its config describes it, and as its tensor headers do if they are on this machine."""

    def __init__(self, config: Config) -> None:
        self.folder = store.locate(config.model.path, weights=False)
        self.config = config = _rehearsal(config, self.folder) if config.run.rehearsal else config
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
        """With the verdict in words."""
        is_packed = packed_weights(self.folder, self.base, self.config.model.quantize)
        arguments = (self.config, self.architecture, is_packed, hardware)
        plan = make_plan(*arguments)
        return plan, verdict(plan, remedies(*arguments) if plan.faults() else [])

    def fetch(self) -> BaseWeights:
        """Downloads and quantizes what is missing."""
        model = self.config.model
        folder = store.locate(model.path, layers=None if model.quantize else model.layers)
        folder = store.quantized_copy(folder) if model.quantize else folder
        if self.base is None or self.base.folder != folder:
            self.base = BaseWeights(folder, model.layers)
        self.base.check_fused_scales()
        return self.base


def _rehearsal(recipe: Config, model_folder: Path) -> Config:
    config = copy.deepcopy(recipe)
    config.model.layers = config.model.layers or rehearsal_layers(read_architecture(model_folder), config.trainer.pp)
    config.run.steps = min(config.run.steps, _REHEARSAL_STEPS)
    config.run.dir = str(Path(config.run.dir) / "rehearsal")
    config.eval.size = min(config.eval.size, _REHEARSAL_EVAL_SIZE)
    config.guard.action = "warn"
    config.wandb.project = None
    config.lora.init_from = None  # it has layers that the rehearsal lacks
    return config


@dataclass(frozen=True)
class Origin:
    """A checkpoint or adapter that a run starts from."""

    folder: Path
    manifest: Manifest | None


class Job:
    def __init__(self, config: Config) -> None:
        self.model = Blueprint(config)
        self.config = config = self.model.config
        if self.model.base is None and store.is_folder(config.model.path):
            self.model.fetch()  # says which file is missing
        self.folder = RunFolder(config.run.dir)
        self.folder.refuse_foreign()
        if config.run.rehearsal:  # it always starts afresh
            for checkpoint in self.folder.checkpoints().values():
                remove_checkpoint(checkpoint)
        self.find_start()
        self.task = Task(config, self.model.folder)
        wanted = max(1, config.run.steps - self.progress.step) * config.rollout.prompts_per_step
        rows, too_long = self.task.check(self.progress.prompts_used, min(wanted, _CHECKED_PROMPTS))
        if too_long:
            limit = config.rollout.max_prompt_tokens
            say(f"{too_long} of the next {rows} prompts exceed rollout.max_prompt_tokens={limit} and are left out.")
        if skipped := self.task.prompts.held_out_too_long:
            say(f"{skipped} held-out prompts exceed rollout.max_prompt_tokens and are left out.")
        if not self.task.prompts.held_out_is_clean:
            say("data.eval is data.train, which is too small to set eval.size rows aside: eval/reward is not held out.")
        if not self.task.prompts.held_out and config.eval.size:
            say("data.eval is not set, so there is no held-out evaluation.")

    def find_start(self) -> None:
        """Reads from the run folder where to go on, and with which of the guard's changes."""
        if kept := kept_overrides(self.config, read_events(self.folder.events)):
            say(f"The guard has set {as_overrides(kept)} for this run. {self.folder.events} says why.")
            self.config = changed(self.config, kept)
        self.resume = self._find_checkpoint()
        self.warm_start = self._find_warm_start() if self.resume is None else None
        manifest = self.resume.manifest if self.resume else None
        self.progress = manifest.progress if manifest else Progress(self.config.run.seed)

    @property
    def finished(self) -> bool:
        return self.resume is not None and self.progress.step >= self.config.run.steps

    def _checkpoint(self, folder: Path) -> Manifest:
        manifest = read_manifest(folder)
        self.model.spec.require_settings(manifest.lora, folder)
        return manifest

    def _find_checkpoint(self) -> Origin | None:
        if not (checkpoints := self.folder.checkpoints()):
            return None
        folder = checkpoints[max(checkpoints)]
        manifest = self._checkpoint(folder)
        if (seed := manifest.progress.seed) != self.config.run.seed:
            raise PostrainError(f"{folder} was made with run.seed={seed}. Set that, or choose another run.dir.")
        return Origin(folder, manifest)

    def _find_warm_start(self) -> Origin | None:
        if self.config.lora.init_from is None:
            return None
        folder = Path(self.config.lora.init_from).expanduser().absolute()
        if is_checkpoint(folder):
            return Origin(folder, self._checkpoint(folder))
        if checkpoints := RunFolder(folder).checkpoints():
            raise PostrainError(f"lora.init_from names a whole run. Name a checkpoint: {checkpoints[max(checkpoints)]}")
        AdapterFile(folder, self.model.spec)
        return Origin(folder, None)

    def require_base(self, fingerprint: str) -> None:
        origin = self.resume or self.warm_start
        if origin and origin.manifest and origin.manifest.base_fingerprint != fingerprint:
            raise PostrainError(
                f"{origin.folder} was trained on another base model than {self.config.model.path} as it is now set up. "
                "Restore model.path, model.quantize and model.layers, or warm-start a new run from its adapter folder."
            )
