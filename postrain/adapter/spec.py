"""Which tensors an adapter has.

A factor is named `<module>.lora_A` or `<module>.lora_B` and is always three-dimensional: `[experts, rank, in]` or
`[experts, out, rank]`. The first dimension is 1 for a dense layer, and for a factor that all experts share.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from postrain.config import LoraConfig
from postrain.errors import PostrainError, some_of, suggest
from postrain.models.architecture import Architecture
from postrain.models.projection import Projection
from postrain.samples import derive_seed

ATTENTION = "attention"
Probe = tuple[str, float]  # an adapter that is random, of this size, on this target, and zero elsewhere
BUCKET_VALUES = 1 << 25
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MOST_RANK = max(_VLLM_RANKS)


@dataclass(frozen=True)
class Factor:
    """One of a projection's two LoRA matrices: A is `[experts, rank, in]` and B is `[experts, out, rank]`."""

    projection: Projection
    side: str  # "A" or "B"
    shape: tuple[int, int, int]

    @property
    def name(self) -> str:
        return f"{self.projection.name}.lora_{self.side}"

    @property
    def per_expert(self) -> bool:
        return self.shape[0] > 1

    def initial_value(self, experts: range, seed: int) -> Tensor:
        """Returns the factor at the start of a run, for the given experts if it has a matrix for each.

        B is zero and A uniform, as in PEFT. Each expert has its own seed, so every layout starts alike.
        """
        indices = experts if self.per_expert else range(1)
        value = torch.zeros(len(indices), *self.shape[1:], device="cpu")
        if self.side == "A":
            bound = self.shape[2] ** -0.5
            for matrix, index in zip(value, indices, strict=True):
                matrix.uniform_(
                    -bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, self.name, index))
                )
        return value

    def probe_value(self, experts: range, size: float) -> Tensor:
        """Returns a random factor. Together, A and B give outputs of about `size` for inputs of size 1."""
        indices = experts if self.per_expert else range(1)
        generators = (torch.Generator().manual_seed(derive_seed("probe", self.name, index)) for index in indices)
        value = torch.stack([torch.randn(self.shape[1:], generator=generator) for generator in generators])
        return value * self.shape[2] ** -0.5 * (size if self.side == "B" else 1)


@dataclass(frozen=True)
class Shard:
    """One trainer rank's part of an adapter. Its per-expert factors start at the global expert `expert_offset`."""

    tensors: dict[str, Tensor]
    expert_offset: int = 0

    def on_host(self, dtype: torch.dtype) -> "Shard":
        """Returns a copy in host memory, rounded to `dtype`."""
        return Shard({name: t.to(dtype, copy=True).cpu() for name, t in self.tensors.items()}, self.expert_offset)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the tensors as NumPy bytes, which Ray's object store maps into each reader instead of copying."""
        arrays = {
            name: (tensor.contiguous().view(torch.uint8).numpy(), tensor.dtype) for name, tensor in self.tensors.items()
        }
        return _shard_of_arrays, (arrays, self.expert_offset)


def _shard_of_arrays(arrays: dict[str, tuple[Any, torch.dtype]], expert_offset: int) -> Shard:
    with warnings.catch_warnings(action="ignore"):  # about the store's read-only memory, which nothing writes to
        return Shard(
            {name: torch.from_numpy(array).view(dtype) for name, (array, dtype) in arrays.items()}, expert_offset
        )


def resolve_targets(config: LoraConfig, architecture: Architecture) -> list[str]:
    """Expands `attention`, and refuses what the model lacks or the sampler would not serve."""
    servable = [p for p in architecture.projections() if p.target not in architecture.refused_targets]
    known = {p.target for p in (servable if config.refuse_unserved else architecture.projections())}
    resolved = set()
    for target in config.targets:
        if target in architecture.refused_targets and target not in known:
            raise PostrainError(f"lora.targets cannot include {target}: {architecture.refused_targets[target]}.")
        if target == ATTENTION:
            modules = set(map(architecture.attention_name, range(architecture.layers)))
            resolved |= {projection.target for projection in servable if projection.parent in modules}
        elif target in known:
            resolved.add(target)
        else:
            hint = suggest(target, {*known, ATTENTION})
            raise PostrainError(f"lora.targets: {architecture.model_type} has no target {target}. {hint}")
    if not resolved:
        raise PostrainError("lora.targets is empty, so there would be nothing to train.")
    return sorted(resolved)


class AdapterSpec:
    """The names and shapes of a LoRA adapter's tensors for one model, whatever the parallel layout.

    Trainer, sampler, checkpoints and exports all go by these names, and number experts over the whole model.

        spec = AdapterSpec(architecture, config.lora)
        spec.factors["model.layers.3.mlp.experts.up_proj.lora_A"].shape  # (experts, rank, hidden)

    With `shared_outer`, all of a layer's experts share the factors that face the residual stream: A of gate and up,
    and B of down.
    """

    def __init__(self, architecture: Architecture, config: LoraConfig) -> None:
        self.architecture = architecture
        self.rank = config.rank
        self.alpha = config.alpha
        self.targets = resolve_targets(config, architecture)
        self.shared_outer = config.expert_layout == "shared_outer" and "experts" in self.targets
        self._by_layer = [
            [
                self._factor(p, side)
                for p in architecture.layer_projections(i)
                if p.target in self.targets
                for side in "AB"
            ]
            for i in range(architecture.layers)
        ]
        self.layers = range(architecture.layers)
        self.factors = self.factors_of(self.layers)

    def factors_of(self, layers: range) -> dict[str, Factor]:
        return {factor.name: factor for layer in layers for factor in self._by_layer[layer]}

    def values(self, layers: range) -> int:
        """Counts the adapter's parameters in these layers."""
        return sum(math.prod(factor.shape) for factor in self.factors_of(layers).values())

    def buckets(self) -> list[range]:
        """Returns the runs of layers that a sync sends at a time, so that neither side holds a second whole adapter."""
        buckets = [range(0)]
        for layer in self.layers:
            grown = range(buckets[-1].start, layer + 1)
            if len(grown) > 1 and self.values(grown) > BUCKET_VALUES:
                buckets.append(range(layer, layer + 1))
            else:
                buckets[-1] = grown
        return buckets

    def _factor(self, projection: Projection, side: str) -> Factor:
        outer = side == ("B" if projection.leaf == "down_proj" else "A")  # the side that faces the residual stream
        copies = 1 if self.shared_outer and outer else projection.experts or 1
        shape = (self.rank, projection.in_features) if side == "A" else (projection.out_features, self.rank)
        return Factor(projection, side, (copies, *shape))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def served_rank(self) -> int:
        """The rank of vLLM's buffers, which come in a few sizes and are padded with zeros."""
        return min(size for size in _VLLM_RANKS if size >= self.rank)

    def settings(self) -> dict[str, Any]:
        """Returns the `lora` keys that decide what stored tensors mean."""
        layout = "shared_outer" if self.shared_outer else "per_expert"
        return {"rank": self.rank, "alpha": self.alpha, "targets": self.targets, "expert_layout": layout}

    def require_settings(self, stored: Mapping[str, Any], origin: object, reason: str = "") -> None:
        """Refuses the adapter in `origin` if its `stored` settings differ from this run's, and names the fix."""
        ours = self.settings()
        if different := [key for key in stored if stored[key] != ours[key]]:
            fix = " ".join(f"lora.{key}={stored[key]}".replace(" ", "").replace("'", "") for key in different)
            has = ", ".join(f"{key} {ours[key]}" for key in different)
            raise PostrainError(
                f"{origin} holds an adapter with other settings than this run ({has}).{reason} Set {fix}."
            )

    def require_start(self, stored: Mapping[str, Any], origin: object, reason: str = "") -> None:
        """Does as `require_settings` for a new run, which may train more targets than the stored adapter has."""
        needed = {**stored, "targets": sorted({*self.targets, *stored["targets"]})}
        if "experts" not in stored["targets"]:
            needed.pop("expert_layout", None)
        self.require_settings(needed, origin, reason)

    def assemble(
        self, shards: Iterable[Shard], experts: range | None = None, layers: range | None = None
    ) -> dict[str, Tensor]:
        """Joins the trainer ranks' shards into whole factors, for all experts and layers or for those given.

        Each expert must arrive exactly once. A factor that lies in a single shard is returned as a view.
        """
        experts = experts or range(self.architecture.experts.count)
        factors = self.factors_of(layers or self.layers)
        pieces: dict[str, list[tuple[int, Tensor]]] = {}
        for shard in shards:
            for name, tensor in shard.tensors.items():
                pieces.setdefault(name, []).append((shard.expert_offset, tensor))
        require_names(factors, pieces, "The trainer's adapter")
        adapter = {}
        for name, factor in factors.items():
            parts = sorted(pieces[name], key=lambda piece: piece[0])
            arrived = [i + offset * factor.per_expert for offset, tensor in parts for i in range(len(tensor))]
            if arrived != list(range(factor.shape[0])) or any(t.shape[1:] != factor.shape[1:] for _, t in parts):
                got = ", ".join(f"{list(tensor.shape)} from expert {offset}" for offset, tensor in parts)
                raise PostrainError(f"The trainer sent {name} as {got}, which does not make up {list(factor.shape)}.")
            if factor.per_expert:
                parts = [(o, tensor[max(0, experts.start - o) : max(0, experts.stop - o)]) for o, tensor in parts]
            wanted = [tensor for _, tensor in parts if len(tensor)]
            adapter[name] = wanted[0] if len(wanted) == 1 else torch.cat(wanted)
        return adapter


def require_names(expected: Iterable[str], present: Iterable[str], origin: object) -> None:
    wanted = set(expected)
    found = set(present)
    if unknown := found - wanted:
        raise PostrainError(f"{origin} has tensors that lora.targets does not cover: {some_of(unknown)}.")
    if missing := wanted - found:
        raise PostrainError(f"{origin} lacks tensors that lora.targets asks for: {some_of(missing)}.")
