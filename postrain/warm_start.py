"""Finds and checks the adapter or checkpoint that `lora.init_from` names."""

from pathlib import Path

from postrain.adapter.peft import WEIGHTS_FILE, AdapterFile
from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.resume import Origin
from postrain.tensor_files import verify_tensors
from postrain.tracking.checkpoints import is_checkpoint, read_manifest
from postrain.tracking.run_folder import RunFolder


def find_warm_start(config: Config, spec: AdapterSpec) -> Origin | None:
    if config.lora.init_from is None:
        return None
    folder = Path(config.lora.init_from).expanduser().absolute()
    if is_checkpoint(folder):
        return Origin(folder, read_manifest(folder))
    if checkpoints := RunFolder(folder).checkpoints():
        raise PostrainError(f"lora.init_from names a whole run. Name a checkpoint: {checkpoints[max(checkpoints)]}")
    AdapterFile(folder, spec)
    if config.checks.weights:
        verify_tensors(folder / WEIGHTS_FILE)
    return Origin(folder, None)
