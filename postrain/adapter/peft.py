"""Adapters in PEFT's folder format, with the tensor names that vLLM serves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor

from postrain.adapter.options import MERGE_ADVICE, SELECTING_OPTIONS, TENSOR_OPTIONS, PeftOptions
from postrain.adapter.spec import MOST_RANK, AdapterSpec, Factor
from postrain.config import LoraConfig
from postrain.errors import PostrainError, some_of
from postrain.models.architecture import Architecture
from postrain.models.naming import Spelling
from postrain.models.projection import Projection
from postrain.support.files import staged, write_json
from postrain.support.tensor_files import FLOATS, open_safetensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
STACKED_LEAVES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def tensor_key(module: str, side: str) -> str:
    return f"{_PREFIX}{module}.lora_{side}.weight"


def fused_module(experts: Projection) -> str:
    """Returns PEFT's name for this projection of all experts.

    PEFT wraps the experts' module once for each parameter: gate_up_proj inside, down_proj outside.
    """
    return experts.parent + ("" if experts.leaf == "down_proj" else ".base_layer")


def _stacked_module(experts: Projection) -> str:
    return f"{experts.parent}.{STACKED_LEAVES[experts.leaf]}"


def _keys(spec: AdapterSpec, factor: Factor) -> list[str]:
    """Returns a name for each matrix of the factor, or a single name for vLLM's stacked shared-outer layout."""
    projection = factor.projection
    modules = [_stacked_module(projection)] if spec.shared_outer and projection.experts else projection.modules()
    return [tensor_key(spec.architecture.naming.stored.theirs(module), factor.side) for module in modules]


def factor_tensors(spec: AdapterSpec, factor: Factor, value: Tensor) -> Iterable[tuple[str, Tensor]]:
    """Returns views of a factor's matrices, each with its name in an adapter file."""
    values = [value] if spec.shared_outer and factor.projection.experts else value.unbind()
    return zip(_keys(spec, factor), values, strict=True)


def peft_config(spec: AdapterSpec, base_model: str) -> dict[str, Any]:
    stored_name = spec.architecture.naming.stored.theirs
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({stored_name(f.projection.name).rpartition(".")[2] for f in spec.factors.values()}),
    }


def save_adapter(folder: Path, spec: AdapterSpec, adapter: Mapping[str, Tensor], base_model: str) -> None:
    """Writes a whole adapter, given by its factors' names, to a folder that vLLM can serve."""
    pairs = [pair for name, factor in spec.factors.items() for pair in factor_tensors(spec, factor, adapter[name])]
    write_json(folder / CONFIG_FILE, peft_config(spec, base_model))
    with staged(folder / WEIGHTS_FILE) as draft:
        write_tensors(draft, lambda: pairs)


@dataclass(frozen=True)
class _Pair:
    """A stored A and B: of one matrix, or of the same matrix of all experts."""

    module: str  # in the tensors' names
    name: str  # the one that PEFT's options refer to

    def key(self, side: str) -> str:
        return tensor_key(self.module, side)


def _fused_parameter(experts: Projection) -> str:
    return f"{experts.parent}.{'down_proj' if experts.leaf == 'down_proj' else 'gate_up_proj'}"


class AdapterFile:
    """A stored adapter that fits `spec`. Experts may be separate, stacked (shared-outer) or fused as PEFT does.

    A run has one rank and one scale, and PEFT may have others for each module. The run must have the largest of the
    ranks. `read` pads the smaller ones and moves what differs in scale into B, so each product B @ A stays as it was.
    """

    def __init__(self, folder: Path, spec: AdapterSpec, any_settings: bool = False) -> None:
        self._path = folder / WEIGHTS_FILE
        self._spec = spec
        self.options = PeftOptions(folder / CONFIG_FILE)
        if self.options.model_type() not in (None, spec.architecture.model_type, spec.architecture.naming.wrapper):
            raise PostrainError(
                f"{self.options.path} says in auto_mapping that the adapter is for a {self.options.model_type()} "
                f"model, but model.path is a {spec.architecture.model_type} model. Set model.path to its base."
            )
        if not self._path.exists() and self._path.with_suffix(".bin").exists():
            raise PostrainError(f"{folder} holds a pickle, which could run any code. Save it as {WEIGHTS_FILE}.")
        self._file = open_safetensors(self._path)
        stored = set(self._file.keys())
        self._stacked = any(".experts.w1." in key for key in stored)
        self._fused = any(".experts.base_layer." in key or ".experts.lora_" in key for key in stored)
        self._spelling = self._spelling_of(stored)
        self.targets = self._whole_targets(stored)
        self._projections = [each for each in spec.architecture.projections() if each.target in self.targets]
        self._require_selected()
        for projection in self._projections:
            self._require_shapes(projection)
        if not any_settings:
            settings, reason = self._settings()
            spec.require_start(settings, folder, reason)

    @classmethod
    def settings_in(cls, folder: Path, architecture: Architecture) -> dict[str, Any]:
        """Returns the `lora` keys with which the adapter in a folder can be read."""
        spec = AdapterSpec(architecture, LoraConfig(targets=["experts"], expert_layout="shared_outer"))
        return {"expert_layout": "shared_outer"} | cls(folder, spec, any_settings=True)._settings()[0]

    def _spelling_of(self, stored: set[str]) -> Spelling:
        """Returns the names that the file uses: the checkpoint's, transformers', or those of the text model alone."""
        architecture = self._spec.architecture
        pairs = [self._pairs(projection, Spelling())[0] for projection in architecture.projections()]
        spellings = (architecture.naming.stored, architecture.naming.modules, Spelling())
        return max(spellings, key=lambda each: sum(tensor_key(each.theirs(p.module), "A") in stored for p in pairs))

    def _pairs(self, projection: Projection, spelling: Spelling | None = None) -> list[_Pair]:
        spelled = (spelling or self._spelling).theirs
        if projection.experts and self._fused:
            return [_Pair(spelled(fused_module(projection)), spelled(_fused_parameter(projection)))]
        if projection.experts and self._stacked:
            return [_Pair(spelled(_stacked_module(projection)), spelled(projection.name))]
        return [_Pair(module, module) for module in map(spelled, projection.modules())]

    def _blamed(self, options: Sequence[str]) -> str:
        """Returns a sentence about the first of these options that is set, as the likely cause of a fault."""
        return "".join(f" {self.options.sets(option)}." for option in self.options.set_among(options)[:1])

    def _whole_targets(self, stored: set[str]) -> list[str]:
        """Returns the entries of `lora.targets` that the file has. It must have all of each, and nothing else."""
        architecture = self._spec.architecture
        keys: dict[str, set[str]] = {}
        for projection in architecture.projections():
            own = (pair.key(side) for pair in self._pairs(projection) for side in "AB")
            keys.setdefault(projection.target, set()).update(own)
        if not stored:
            raise PostrainError(f"{self._path} holds no tensors. Save the adapter again.")
        if unknown := stored.difference(*keys.values()):
            raise PostrainError(
                f"{self._path} has tensors that postrain's LoRA does not cover: {some_of(unknown)}."
                f"{self._blamed(TENSOR_OPTIONS)} postrain adapts attention, experts and MLPs in the "
                f"{architecture.layers} layers of model.path, and no routers, embeddings or biases. "
                f"Is the adapter for this model? If so: {MERGE_ADVICE}"
            )
        targets = sorted(target for target in keys if keys[target] & stored)
        for target in targets:
            if missing := keys[target] - stored:
                raise PostrainError(
                    f"{self._path} has only part of the target {target}, and lacks tensors: {some_of(missing)}."
                    f"{self._blamed(SELECTING_OPTIONS)} postrain adapts a target in every layer, and in all three "
                    f"matrices of every expert. Is the adapter for this model? If so: {MERGE_ADVICE}"
                )
            if target in architecture.refused_targets and target not in self._spec.targets:
                raise PostrainError(
                    f"{self._path} adapts {target}, which lora.targets cannot include: "
                    f"{architecture.refused_targets[target]}. {MERGE_ADVICE}"
                )
        return targets

    def _require_selected(self) -> None:
        """Refuses tensors of a module that the options do not select. PEFT drops them, and vLLM uses them."""
        targeted = False
        dropped = []
        for layer in self._spec.layers:
            for projection in self._spec.architecture.layer_projections(layer):
                if projection.target not in self.targets:
                    continue
                module = self._pairs(projection)[0]
                names = [module.name, module.module, self._spelling.theirs(projection.module(0))]
                if projection.experts:
                    names += map(self._spelling.theirs, (projection.parent, _fused_parameter(projection)))
                if not self.options.is_targeted(names):
                    dropped.append(("target_modules", module.name))
                    continue
                targeted = True
                excluding = self.options.excluded_by(module.name, layer)
                if excluding and not (projection.experts and self._fused):  # PEFT excludes no parameters
                    dropped.append((excluding, module.name))
        if targeted and dropped:  # options that select nothing are in another tool's words, such as "all-linear"
            option, name = dropped[0]
            raise PostrainError(
                f"{self.options.sets(option)}, which leaves out {name}, but {WEIGHTS_FILE} adapts that. "
                f"Correct {option}, or save the adapter again with PEFT."
            )

    def _allowed_shapes(self, projection: Projection, side: str, rank: int) -> list[list[int]]:
        height, width = (rank, projection.in_features) if side == "A" else (projection.out_features, rank)
        count = projection.experts
        if count and self._fused:
            halves = 1 if projection.leaf == "down_proj" else 2
            return [[count * height, width] if side == "A" else [halves * height, width * count]]
        if count and self._stacked:
            return [[count, height, width], [1, height, width]]
        return [[height, width]]

    def _require_shapes(self, projection: Projection) -> None:
        for pair, side in product(self._pairs(projection), "AB"):
            key = pair.key(side)
            rank = self.options.rank(pair.name)
            stored = self._file.get_slice(key)
            allowed = self._allowed_shapes(projection, side, rank)
            if stored.get_dtype() not in FLOATS:
                raise PostrainError(f"{self._path}: {key} is {stored.get_dtype()}, not a 16- or 32-bit float.")
            if (shape := stored.get_shape()) not in allowed:
                transposed = " PEFT before 0.19 wrote fused experts transposed, which postrain does not read."
                raise PostrainError(
                    f"{self._path}: {key} has shape {shape}, but this model needs {allowed[0]} at rank {rank}. "
                    f"Check model.path, and r and rank_pattern in {CONFIG_FILE}.{self._blamed(['use_qalora'])}"
                    + transposed
                    * bool(projection.experts and self._fused)
                )

    def _shares_outer_factors(self) -> bool:
        outer = [
            factor for factor in self._spec.factors.values() if factor.projection.experts and not factor.per_expert
        ]
        keys = (self._pairs(factor.projection)[0].key(factor.side) for factor in outer)
        return self._stacked and all(self._file.get_slice(key).get_shape()[0] == 1 for key in keys)

    def _settings(self) -> tuple[dict[str, Any], str]:
        """Returns the `lora` keys that a run needs for this adapter, and sentences on those that may surprise."""
        spec = self._spec
        options = self.options
        names = (pair.name for projection in self._projections for pair in self._pairs(projection))
        widest = max(names, key=options.rank)
        rank = options.rank(widest)
        if rank > MOST_RANK:
            raise PostrainError(f"{self._path} has rank {rank}, and vLLM serves {MOST_RANK} at most. {MERGE_ADVICE}")
        # The rounding keeps a square root short enough to type. `read` makes up for it.
        alpha = float(f"{options.scale() * rank:.6g}")
        alpha = spec.alpha if math.isclose(alpha, spec.alpha, rel_tol=1e-5) else alpha
        settings: dict[str, Any] = {
            "rank": rank,
            "alpha": int(alpha) if alpha.is_integer() else alpha,
            "targets": self.targets,
        }
        if "experts" in self.targets and spec.shared_outer and not self._shares_outer_factors():
            settings["expert_layout"] = "per_expert"  # the other way round loses nothing
        reason = f" Its largest rank is {rank}, in {widest}." * (rank != options.rank())
        reason += f" With use_rslora, its scale is {options.scale():.4g}." * bool(options.get("use_rslora"))
        return settings, reason

    def require_finite(self) -> None:
        """Refuses NaN and infinity. It reads every tensor, so that no engine has to load before a bad one is found."""
        for key in self._file.keys():  # noqa: SIM118  (it is no dict)
            if not self._file.get_tensor(key).isfinite().all():
                raise PostrainError(f"{self._path}: {key} holds NaN or infinity.")

    def _stored_matrices(self, factor: Factor, experts: range) -> list[tuple[_Pair, Tensor]]:
        projection = factor.projection
        pairs = self._pairs(projection)
        mine = experts if factor.per_expert else range(1)
        if not projection.experts or not (self._fused or self._stacked):
            return [(pairs[i], self._file.get_tensor(pairs[i].key(factor.side))) for i in mine]
        stored = self._file.get_tensor(pairs[0].key(factor.side))
        if not self._fused:
            stored = stored.expand(projection.experts, -1, -1)
        elif factor.side == "A":
            stored = stored.unflatten(0, (projection.experts, -1))
        else:
            first = projection.out_features if projection.leaf == "up_proj" else 0
            half = stored[first : first + projection.out_features]
            stored = half.unflatten(1, (-1, projection.experts)).permute(2, 0, 1)
        return [(pairs[0], stored[i]) for i in mine]

    def read(self, factor: Factor, experts: range, seed: int = 0) -> Tensor:
        """Returns the factor in float32, for the given experts if it has a matrix for each.

        Targets and ranks that the file lacks are as in a new run with this seed: zero in B, and random in A, or they
        would get no gradient.
        """
        value = factor.initial_value(experts, seed)
        if factor.projection.target not in self.targets:
            return value
        for matrix, (pair, stored) in zip(value, self._stored_matrices(factor, experts), strict=True):
            if factor.side == "A":
                matrix[: len(stored)] = stored
            else:
                matrix[:, : stored.shape[1]] = stored.float() * (self.options.scale(pair.name) / self._spec.scale)
        if not value.isfinite().all():
            raise PostrainError(f"{self._path}: {factor.name} holds NaN or infinity.")
        return value
