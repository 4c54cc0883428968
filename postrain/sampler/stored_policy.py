"""Reads an adapter for a sampler that has no trainer beside it, as in an evaluation."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from postrain.adapter.peft import AdapterFile
from postrain.adapter.spec import AdapterSpec, Factor, Probe
from postrain.store.checkpoints import is_checkpoint
from postrain.store.stored_adapter import StoredAdapter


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
