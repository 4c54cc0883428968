"""Puts an adapter into vLLM's LoRA slot, and reads it back to prove that every factor arrived where it belongs."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.lora.request import LoRARequest

from postrain.adapter.peft import STACKED_LEAVES
from postrain.adapter.spec import AdapterSpec
from postrain.compat.vllm import activate_empty_adapter
from postrain.errors import PostrainError, some_of
from postrain.models.projection import GATED_MLP


class AdapterSlot:
    """The policy's adapter in vLLM's single LoRA slot, on one sampler rank.

    `manager` is vLLM's LoRA manager on this rank, which holds `experts`. Call `load` for each of `spec.buckets()` in
    order. After the last, `request` is the `LoRARequest` to sample with; until then it is None.
    `multipliers` are those of `sibling_scales.factor_multipliers`.
    """

    def __init__(self, manager: Any, spec: AdapterSpec, experts: range, multipliers: Mapping[str, Tensor]) -> None:
        self.multipliers = multipliers
        self.manager = manager
        self.spec = spec
        self.experts = experts
        self.projections = {factor.projection.name: factor.projection for factor in spec.factors.values()}
        self._section_heights = {each.name: each.sections for each in spec.architecture.projections()}
        self.request: Any = None
        self._loads = 0
        self._next_layer = 0

    def require_slots(self) -> None:
        """Refuses a target that vLLM has no slot for. vLLM would ignore its tensors."""
        if homeless := self.projections.keys() - {name for name, *_ in self._slots()}:
            raise PostrainError(f"vLLM has no adapter slot for {some_of(homeless)}. Remove it from lora.targets.")

    def load(self, layers: range, adapter: Mapping[str, Tensor]) -> None:
        """Copies the next layers' factors straight into the slot, and verifies them.

        `adapter` has this rank's experts only, and is not kept.
        """
        if layers.start == 0:
            self._begin()
        elif layers.start != self._next_layer:
            raise RuntimeError(f"The adapter's layer {layers.start} arrived before layer {self._next_layer}.")
        factors = {
            name: (
                self._as_applied(adapter, f"{name}.lora_A"),
                self._as_applied(adapter, f"{name}.lora_B") * self.spec.scale,
            )
            for name in {factor.projection.name for factor in self.spec.factors_of(layers).values()}
        }
        for name, module in self.manager.modules.items():
            members = self._members(name, tuple(STACKED_LEAVES))
            if any(member in factors for member in members):
                sides = ([factors[m][side] if m in factors else None for m in members] for side in range(2))
                module.set_lora(0, *(_as_taken(name, side) for side in sides))
        self.verify(factors)
        self._next_layer = layers.stop
        if layers.stop == self.spec.layers.stop:
            # vLLM would turn to the path only if it had lost the adapter, and must then fail.
            self.request = LoRARequest(f"policy-{self._loads}", self._loads, "/nonexistent")

    def _as_applied(self, adapter: Mapping[str, Tensor], name: str) -> Tensor:
        factor = adapter[name]
        if name not in self.multipliers:
            return factor
        return (factor * self.multipliers[name].to(factor.device)).to(factor.dtype)

    def _begin(self) -> None:
        """Activates an empty adapter. Each gets a new name, as cached prefixes are keyed by it."""
        self.request = None
        self._loads += 1
        activate_empty_adapter(self.manager, self._loads, self.spec.rank)

    def tensors(self) -> list[Tensor]:
        return [buffer for _, _, _, *buffers in self._slots() for buffer in buffers]

    def _members(self, module: str, expert_leaves: tuple[str, ...]) -> list[str]:
        if module.endswith(".experts"):
            return [f"{module}.{leaf}" for leaf in expert_leaves]
        return self.manager.packed_modules.get(module, [module])

    def _slots(self) -> Iterator[tuple[str, slice, Any, Tensor, Tensor]]:
        """Yields each section of a projection that vLLM can adapt: its rows, its module, and A's and B's buffers."""
        for name, module in self.manager.modules.items():
            if name.endswith(".experts"):
                a = module.w13_lora_a_stacked + module.w2_lora_a_stacked
                b = module.w13_lora_b_stacked + module.w2_lora_b_stacked
            else:
                a = module.lora_a_stacked
                b = module.lora_b_stacked
            sections = [(member, rows) for member in self._members(name, GATED_MLP) for rows in self._sections(member)]
            for (member, rows), inner, outer in zip(sections, a, b, strict=False):
                yield member, rows, module, inner[0], outer[0]

    def _sections(self, name: str) -> list[slice]:
        bounds = accumulate(self._section_heights.get(name, ()), initial=0)
        return [slice(*ends) for ends in pairwise(bounds)] or [slice(None)]

    def verify(self, factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Raises unless vLLM's buffers hold, bit for bit, this rank's part of each projection's A and B."""
        for name, rows, module, *buffers in self._slots():
            for side, held, sent in zip("AB", buffers, factors.get(name, ()), strict=False):
                if not _holds(held, sent[:, rows] if side == "B" else sent, side, module):
                    raise PostrainError(f"After the sync, vLLM does not hold what was sent for {name}.")


def _as_taken(module: str, factors: list[Any]) -> Any:
    """Returns factors in the form that a module's `set_lora` takes.

    Experts stay stacked. Under PEFT's names they would be up to 115,000 tensors for vLLM to stack again.
    """
    if module.endswith(".experts"):
        return factors
    matrices = [None if factor is None else factor[0] for factor in factors]
    return matrices if len(matrices) > 1 else matrices[0]


def _holds(held: Tensor, sent: Tensor, side: str, module: Any) -> bool:
    """Says whether vLLM's buffer has this tensor-parallel rank's part of a factor, padded with zeros."""
    axis = 2 if side == "A" else 1
    # More ranks than pieces happens with key-value heads, which neighbouring ranks then share.
    pieces = min(module.tp_size, -(-sent.shape[axis] // held.shape[axis]))
    part = sent.chunk(pieces, axis)[module.tp_rank * pieces // module.tp_size]
    _, height, width = part.shape
    padded = held[:, height:].any() or held[:, :, width:].any()
    return not padded and _same_bits(held[:, :height, :width], part.to(held.device).expand(len(held), -1, -1))


def _same_bits(*pair: Tensor) -> bool:
    """Compares two tensors, eight bytes at a time where they allow it, which is several times faster on a CPU."""
    flat = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in pair]
    if all(len(each) % 8 == each.storage_offset() % 8 == 0 for each in flat):
        flat = [each.view(torch.int64) for each in flat]
    return torch.equal(*flat)
