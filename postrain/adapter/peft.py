"""Adapters in PEFT's folder format, with the tensor names that vLLM serves."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from postrain.adapter.spec import AdapterSpec, Factor, require_names
from postrain.errors import PostrainError
from postrain.files import read_json, staged, write_json
from postrain.models.architecture import Projection
from postrain.tensor_files import FLOATS, open_safetensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
STACKED_LEAVES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_UNSUPPORTED_OPTIONS = ("use_dora", "use_rslora", "modules_to_save", "alora_invocation_tokens", "layer_replication")


def tensor_key(module: str, side: str) -> str:
    return f"{_PREFIX}{module}.lora_{side}.weight"


def fused_module(experts: Projection) -> str:
    """PEFT wraps the experts' module once for each parameter: gate_up_proj inside, down_proj outside."""
    return experts.parent + ("" if experts.leaf == "down_proj" else ".base_layer")


def _keys(factor: Factor, stacked: bool) -> list[str]:
    """One name for each matrix of the factor, or a single name for vLLM's stacked shared-outer layout."""
    projection = factor.projection
    if stacked and projection.experts:
        return [tensor_key(f"{projection.parent}.{STACKED_LEAVES[projection.leaf]}", factor.side)]
    return [tensor_key(module, factor.side) for module in projection.modules()]


def factor_tensors(spec: AdapterSpec, factor: Factor, value: Tensor) -> Iterable[tuple[str, Tensor]]:
    """Views of a factor under their names in a file."""
    values = [value] if spec.shared_outer and factor.projection.experts else value.unbind()
    return zip(_keys(factor, spec.shared_outer), values, strict=True)


def peft_config(spec: AdapterSpec, base_model: str) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({factor.projection.leaf for factor in spec.factors.values()}),
    }


def save_adapter(folder: Path, spec: AdapterSpec, adapter: Mapping[str, Tensor], base_model: str) -> None:
    pairs = [pair for name, factor in spec.factors.items() for pair in factor_tensors(spec, factor, adapter[name])]
    write_json(folder / CONFIG_FILE, peft_config(spec, base_model))
    with staged(folder / WEIGHTS_FILE) as draft:
        write_tensors(draft, lambda: pairs)


def _patterns(config: Mapping[str, Any], key: str, path: Path) -> dict[re.Pattern[str], Any]:
    """The modules that have a rank or an alpha of their own."""
    try:
        return {re.compile(rf"(.*\.)?({pattern})"): value for pattern, value in (config.get(key) or {}).items()}
    except (AttributeError, re.error):
        raise PostrainError(f"{path}: {key} must map patterns of module names to numbers.") from None


class AdapterFile:
    """A stored adapter that fits `spec`. Experts may be separate, stacked (shared-outer) or fused as PEFT does."""

    def __init__(self, folder: Path, spec: AdapterSpec) -> None:
        self._path = folder / WEIGHTS_FILE
        self._spec = spec
        config = read_json(folder / CONFIG_FILE)
        if options := [option for option in _UNSUPPORTED_OPTIONS if config.get(option)]:
            raise PostrainError(f"{folder / CONFIG_FILE} sets {options[0]}; postrain starts from plain LoRA only.")
        if not self._path.exists() and self._path.with_suffix(".bin").exists():
            raise PostrainError(f"{folder} holds a pickle, which could run any code. Save it as {WEIGHTS_FILE}.")
        self._file = open_safetensors(self._path)
        stored = set(self._file.keys())
        self._stacked = any(".experts.w1." in key for key in stored)
        self._fused = any(".experts.base_layer." in key for key in stored)
        settings = {"rank": config.get("r"), "alpha": config.get("lora_alpha")}
        if spec.shared_outer and not self._stacked:  # the other way round loses nothing
            settings["expert_layout"] = "per_expert"
        spec.require_settings(settings, folder)
        self._rank_pattern = _patterns(config, "rank_pattern", folder / CONFIG_FILE)
        self._alpha_pattern = _patterns(config, "alpha_pattern", folder / CONFIG_FILE)
        require_names(
            {key for factor in spec.factors.values() for key in self._stored_keys(factor)}, stored, self._path
        )
        for factor in spec.factors.values():
            self._check(factor)

    def _is_fused(self, factor: Factor) -> bool:
        return self._fused and factor.projection.experts > 0

    def _stored_keys(self, factor: Factor) -> list[str]:
        projection = factor.projection
        if not self._is_fused(factor):
            return _keys(factor, self._stacked)
        return [tensor_key(fused_module(projection), factor.side)]

    def _check(self, factor: Factor) -> None:
        projection, (_, height, width) = factor.projection, factor.shape
        name = projection.name
        allowed = [[height, width]]
        if self._is_fused(factor):
            halves = 1 if projection.leaf == "down_proj" else 2
            name = f"{projection.parent}.{'down_proj' if halves == 1 else 'gate_up_proj'}"
            count = projection.experts
            allowed = [[count * height, width] if factor.side == "A" else [halves * height, width * count]]
        elif self._stacked and projection.experts:
            allowed = [list(factor.shape), [1, height, width]]
        for patterns, ours in ((self._rank_pattern, self._spec.rank), (self._alpha_pattern, self._spec.alpha)):
            for pattern, value in patterns.items():
                if value != ours and pattern.fullmatch(name):
                    raise PostrainError(
                        f"{self._path} gives {name} its own rank or alpha; postrain uses one for all. "
                        "If it is postrain's export for PEFT, start from the checkpoint instead."
                    )
        for key in self._stored_keys(factor):
            stored = self._file.get_slice(key)
            if stored.get_dtype() not in FLOATS:
                raise PostrainError(f"{self._path}: {key} is {stored.get_dtype()}, not a 16- or 32-bit float.")
            if (shape := stored.get_shape()) not in allowed:
                raise PostrainError(f"{self._path}: {key} has shape {shape}, but this model needs {allowed[0]}.")

    def read(self, factor: Factor, experts: range) -> Tensor:
        """The factor, for the given experts if it has a matrix for each."""
        keys, projection = self._stored_keys(factor), factor.projection
        mine = slice(experts.start, experts.stop) if factor.per_expert else slice(0, 1)
        if self._is_fused(factor):
            fused = self._file.get_tensor(keys[0])
            if factor.side == "A":
                value = fused.unflatten(0, (projection.experts, -1))[mine]
            else:
                first = factor.shape[1] if projection.leaf == "up_proj" else 0
                value = (
                    fused[first : first + factor.shape[1]].unflatten(1, (-1, projection.experts)).permute(2, 0, 1)[mine]
                )
        elif self._stacked and projection.experts:
            value = self._file.get_tensor(keys[0]).expand(factor.shape)[mine]
        else:
            value = torch.stack([self._file.get_tensor(key) for key in keys[mine]])
        if not value.isfinite().all():
            raise PostrainError(f"{self._path}: {factor.name} holds NaN or infinity.")
        return value
