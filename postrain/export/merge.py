"""A base with the adapter added to its weights, a few matrices at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from postrain.export.rounding import Changed, Rounding
from postrain.models.projection import Projection
from postrain.models.sibling_scales import read_for_engine, unfusable
from postrain.models.weights import BaseWeights
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import NVFP4, format_of
from postrain.store.stored_adapter import StoredAdapter
from postrain.support.progress import Tally
from postrain.support.tensor_files import Streamed


def _values(weight: Weight) -> Tensor:
    return format_of(weight).decode(weight, torch.float32)


def _size(projection: Projection) -> int:
    return projection.out_features * projection.in_features


class Merge:
    """Adds an adapter to a base's weights as they are written, and measures how much of it survives rounding.

    Without `nvfp4` the projections come out in bfloat16. With it, those that the base has in NVFP4 are quantized
    again, and of a 16-bit base the routed experts are.
    FP8 weights always become bfloat16, as stock vLLM would round their inputs to FP8, which training did not do.
    """

    def __init__(self, base: BaseWeights, adapter: StoredAdapter | None, nvfp4: bool) -> None:
        self._base = base
        self._adapter = adapter
        self._nvfp4 = nvfp4
        self._quantized = base.quantized
        self._unfusable = unfusable(base)
        self._rounding = Rounding()
        self.tally = Tally()  # of the projections' values

    def figures(self) -> dict[str, float]:
        """Returns the shares of the adapter's change that were kept and added as error. Call it after writing."""
        sums = self._rounding
        if not sums.wanted:
            return {}
        return {"weights_survived": sums.kept / sums.wanted, "weights_error": math.sqrt(sums.error / sums.wanted)}

    def weights(self) -> Iterator[tuple[str, Weight | Streamed]]:
        """Yields every weight of the merged model by name."""
        architecture = self._base.architecture
        self.tally.total = sum((each.experts or 1) * _size(each) for each in architecture.projections())
        for name in architecture.plain_tensors():
            weight = self._base.read(name)
            kept = isinstance(weight, Tensor) or (self._nvfp4 and format_of(weight) is NVFP4)
            yield name, weight if kept else _values(weight).bfloat16()
        stacked_names = {ours: theirs for theirs, ours in architecture.stored_suffixes.items()}
        for siblings in architecture.siblings():
            block, _, _ = siblings[0].parent.rpartition(".")
            suffix = stacked_names.get(".experts.gate_up_proj" if len(siblings) > 1 else ".experts.down_proj")
            if siblings[0].experts and suffix and not self._nvfp4:  # the only form in which transformers reads them
                yield block + suffix, self._stacked(siblings)
                continue
            for expert, weights in enumerate(self._experts(siblings)):
                yield from ((p.weight_name(expert), w) for p, w in zip(siblings, weights, strict=True))

    def _stacked(self, siblings: list[Projection]) -> Streamed:
        """Returns `[experts, out, in]` in bfloat16, with each expert's siblings one above the other."""

        def matrices() -> Iterator[Tensor]:
            factors = [self._factors(projection) for projection in siblings]
            for expert in range(siblings[0].experts):
                for projection, own in zip(siblings, factors, strict=True):
                    yield self._rounding.to_bfloat16(self._changed(projection, own, expert))
                    self.tally.done += _size(projection)

        height = sum(projection.out_features for projection in siblings)
        return Streamed((siblings[0].experts, height, siblings[0].in_features), torch.bfloat16, matrices)

    def _experts(self, siblings: list[Projection]) -> Iterator[list[Weight]]:
        """Yields the siblings' merged weights for one expert at a time."""
        factors = [self._factors(projection) for projection in siblings]
        # Stock vLLM gives siblings one global scale, so those that are not quantized anew must come to share it.
        kept = self._nvfp4 and not any(factors)
        fusable = siblings[0].name not in self._unfusable
        stored_format = self._base.weight_format(siblings[0].weight_name())
        belongs_in_nvfp4 = stored_format is NVFP4 if self._quantized else siblings[0].experts > 0
        packed = self._nvfp4 and belongs_in_nvfp4 and (fusable or not kept)
        for expert in range(siblings[0].experts or 1):
            self.tally.done += sum(map(_size, siblings))
            if kept and fusable and stored_format is NVFP4:
                yield [read_for_engine(self._base, projection, expert) for projection in siblings]
                continue
            changed = [self._changed(p, own, expert) for p, own in zip(siblings, factors, strict=True)]
            yield [*(self._rounding.to_nvfp4(changed) if packed else map(self._rounding.to_bfloat16, changed))]

    def _factors(self, projection: Projection) -> tuple[Tensor, Tensor] | None:
        return self._adapter.factors(projection) if self._adapter else None

    def _changed(self, projection: Projection, factors: tuple[Tensor, Tensor] | None, expert: int) -> Changed:
        weight = self._base.read(projection.weight_name(expert))
        if factors and self._adapter:
            return Changed(weight, factors[0][expert], self._adapter.spec.scale * factors[1][expert].float())
        return Changed(weight, torch.empty(0, projection.in_features), torch.empty(projection.out_features, 0))
