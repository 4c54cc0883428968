"""Everything about a run that can be checked before a weight is loaded."""

import copy
from pathlib import Path

from postrain.adapter.peft import WEIGHTS_FILE, AdapterFile
from postrain.adapter.spec import AdapterSpec
from postrain.config import Config, as_overrides, changed
from postrain.errors import PostrainError
from postrain.memory.advice import remedies
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan, make_plan
from postrain.memory.table import verdict
from postrain.models import read_architecture, store
from postrain.models.architecture import constants
from postrain.models.layout import check_layouts, rehearsal_layers
from postrain.models.storage import packed_weights
from postrain.models.weights import BaseWeights, has_weights
from postrain.resume import Origin, changes_since, newest_whole, require_same_data, show_changes
from postrain.tasks.task import Task
from postrain.tensor_files import verify_tensors
from postrain.tracking.checkpoints import Manifest, Progress, is_checkpoint, read_manifest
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
        layers, verify = None if model.quantize else model.layers, self.config.checks.weights
        folder = store.locate(model.path, layers=layers)
        if verify:
            store.verify_weights(folder, layers)
        if model.quantize:
            folder = store.quantized_copy(folder)
            if verify:
                store.verify_weights(folder, model.layers)
        if self.base is None or self.base.folder != folder:
            self.base = BaseWeights(folder, model.layers)
        self.base.check_fused_scales()
        return self.base

    def constants(self) -> dict[str, float]:
        """The numbers from config.json that decide what the weights compute."""
        return {name: value for name, value in constants(self.architecture).items() if name != "max_positions"}

    def require_base_of(self, checkpoint: Path, manifest: Manifest, fingerprint: str) -> None:
        ours, theirs = self.constants(), manifest.base_constants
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


def folder_of(config: Config) -> RunFolder:
    return RunFolder(Path(config.run.dir, *["rehearsal"] * config.run.rehearsal))


class Job:
    """Making one changes nothing in the run folder."""

    def __init__(self, config: Config) -> None:
        self.model = Blueprint(config)
        self.config = config = self.model.config
        if self.model.base is None and store.is_folder(config.model.path):
            self.model.fetch()  # says which file is missing
        self.folder = RunFolder(config.run.dir)
        self.folder.refuse_foreign()
        self.find_start()
        changes = changes_since(self.folder, self.config) if self.resume else {}
        show_changes(changes, self.config)
        self._require_fit()
        self.task = Task(config, self.model.folder)
        self.data_fingerprint = self.task.prompts.fingerprint()
        if self.resume:
            require_same_data(self.resume, self.data_fingerprint, changes)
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
        self.resume = newest_whole(self.folder)
        self.warm_start = self._find_warm_start() if self.resume is None else None
        manifest = self.resume.manifest if self.resume else None
        self.progress = manifest.progress if manifest else Progress(self.config.run.seed)

    @property
    def finished(self) -> bool:
        step = self.progress.step
        return self.resume is not None and step >= self.config.run.steps and not self.folder.awaits_evaluation(step)

    def _require_fit(self) -> None:
        if (origin := self.resume or self.warm_start) and origin.manifest:
            self.model.spec.require_settings(origin.manifest.lora, origin.folder)
            if (seed := self.progress.seed) != self.config.run.seed:
                raise PostrainError(
                    f"{origin.folder} was made with run.seed={seed}. Set that, or choose another run.dir."
                )

    def _find_warm_start(self) -> Origin | None:
        if self.config.lora.init_from is None:
            return None
        folder = Path(self.config.lora.init_from).expanduser().absolute()
        if is_checkpoint(folder):
            return Origin(folder, read_manifest(folder))
        if checkpoints := RunFolder(folder).checkpoints():
            raise PostrainError(f"lora.init_from names a whole run. Name a checkpoint: {checkpoints[max(checkpoints)]}")
        AdapterFile(folder, self.model.spec)
        if self.config.checks.weights:
            verify_tensors(folder / WEIGHTS_FILE)
        return Origin(folder, None)

    def manifest(self, progress: Progress, fingerprint: str) -> Manifest:
        model = self.model
        return Manifest(progress, fingerprint, model.spec.settings(), self.data_fingerprint, model.constants())

    def require_base(self, fingerprint: str) -> None:
        if (origin := self.resume or self.warm_start) and origin.manifest:
            self.model.require_base_of(origin.folder, origin.manifest, fingerprint)
