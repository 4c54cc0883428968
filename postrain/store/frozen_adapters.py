"""Reads an adapter that is not trained: a teacher's, a KL reference's, or the one that is evaluated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from postrain.adapter.peft import AdapterFile
from postrain.adapter.spec import AdapterSpec, Factor, Probe
from postrain.config import LoraConfig
from postrain.models.architecture import Architecture
from postrain.store.checkpoints import is_checkpoint, peek_manifest
from postrain.store.run_folder import RunFolder, past_best_link, run_and_checkpoint
from postrain.store.stored_adapter import StoredAdapter

REFERENCE = "reference"
TEACHER = "teacher"


@dataclass(frozen=True)
class FrozenAdapter:
    """Where an adapter is, as for `factor_reader`, and the settings that it was trained with."""

    source: Path | Probe
    lora: LoraConfig


def adapter_folder(name: str) -> Path:
    """Returns the folder of a checkpoint or of a PEFT adapter. A run stands for its newest checkpoint."""
    path = past_best_link(Path(name))
    return run_and_checkpoint(path)[1] if RunFolder(path).is_run() else path


def stored_settings(folder: Path, architecture: Architecture) -> LoraConfig:
    """Returns the rank, alpha, targets and layout of the adapter in such a folder."""
    if is_checkpoint(folder):
        return LoraConfig(**peek_manifest(folder).lora)
    return LoraConfig(**AdapterFile.settings_in(folder, architecture))


def factor_reader(
    source: Path | Probe | None, spec: AdapterSpec, experts: range, dtype: torch.dtype
) -> Callable[[Factor], Tensor]:
    """Returns a function that gives a factor for these experts, with the values that a trainer would send.

    `source` is a checkpoint, an adapter's folder, a probe, or None for the base. What it lacks is zero.
    """
    checkpoint = StoredAdapter(source, spec, dtype) if isinstance(source, Path) and is_checkpoint(source) else None
    file = AdapterFile(source, spec) if isinstance(source, Path) and not checkpoint else None

    def read(factor: Factor) -> Tensor:
        own = experts if factor.per_expert else range(1)
        if file:
            return file.read(factor, experts).to(dtype)
        if checkpoint and checkpoint.has(factor.name):
            return checkpoint.read(factor.name)[own.start : own.stop]
        if isinstance(source, tuple) and source[0] == factor.projection.target:
            return factor.probe_value(experts, source[1]).to(dtype)
        return torch.zeros(len(own), *factor.shape[1:], dtype=dtype, device="cpu")

    return read
