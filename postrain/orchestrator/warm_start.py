"""Finds and checks the adapter or checkpoint that `lora.init_from` names."""

import re
from collections.abc import Sequence
from pathlib import Path

from postrain.adapter.options import PeftOptions
from postrain.adapter.peft import WEIGHTS_FILE, AdapterFile
from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.monitor.console import say
from postrain.orchestrator.resume import Origin
from postrain.store.checkpoints import is_checkpoint, read_manifest
from postrain.store.run_folder import RunFolder, past_best_link
from postrain.support.tensor_files import verify_tensors


def find_warm_start(config: Config, spec: AdapterSpec) -> Origin | None:
    """Checks that the run can start from `lora.init_from`, and says what it does not take from there."""
    if config.lora.init_from is None:
        return None
    folder = past_best_link(Path(config.lora.init_from))
    if is_checkpoint(folder):
        manifest = read_manifest(folder)
        spec.require_start(manifest.lora, folder)
        _name_fresh_targets(spec, manifest.lora["targets"], folder)
        return Origin(folder, manifest)
    if checkpoints := RunFolder(folder).checkpoints():
        raise PostrainError(f"lora.init_from names a whole run. Name a checkpoint: {checkpoints[max(checkpoints)]}")
    adapter = AdapterFile(folder, spec)
    if config.checks.weights:
        verify_tensors(folder / WEIGHTS_FILE)
    adapter.require_finite()
    _name_fresh_targets(spec, adapter.targets, folder)
    warn_of_another_base(adapter.options, config.model.path)
    if adapter.options.get("lora_dropout"):
        say(f"{adapter.options.sets('lora_dropout')}, but postrain trains without dropout.")
    if unknown := adapter.options.unknown:
        say(f"Warning: {adapter.options.path} has fields that PEFT and postrain both ignore: {', '.join(unknown)}.")
    return Origin(folder, None)


def _name_fresh_targets(spec: AdapterSpec, stored: Sequence[str], folder: Path) -> None:
    if fresh := [target for target in spec.targets if target not in stored]:
        say(f"{folder} has no adapter for {', '.join(fresh)}. These targets start fresh.")


def _model_name(path: str) -> str:
    """The part that a hub name, its folder in the hub's cache and a copy of that folder have in common."""
    cached = re.search(r"models--[^/]+?--([^/]+)/snapshots/", path)
    return (cached[1] if cached else Path(path).name).lower()


def warn_of_another_base(options: PeftOptions, model_path: str) -> None:
    """PEFT records only a name, and the same weights go by many: a copy's, or a quantized release's."""
    theirs = options.get("base_model_name_or_path")
    if theirs and _model_name(str(theirs)) != _model_name(model_path):
        say(f"Warning: {options.sets('base_model_name_or_path')}. Check that model.path={model_path} is that model.")
    elif options.get("revision") not in (None, "", "main"):
        say(f"Warning: {options.sets('revision')}. Check that model.path={model_path} is that revision.")
