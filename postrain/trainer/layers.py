"""The linear layers that postrain puts into Megatron's model: a frozen weight, packed or not, plus the adapter."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from postrain.models.projection import Projection, Split
from postrain.models.sibling_scales import read_for_engine
from postrain.models.weights import BaseWeights
from postrain.nvfp4.adapted import adapted_linear
from postrain.nvfp4.checkpoint import ALL
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.formats import FormatLookup
from postrain.nvfp4.groups import Groups, one_group
from postrain.nvfp4.marlin import EngineWeight, MarlinPacked
from postrain.trainer import cpu_ops
from postrain.trainer.lora import Lora
from postrain.trainer.ranks import Ranks
from postrain.trainer.remade import remade


@dataclass(frozen=True)
class Context:
    """What all layers of one rank's model share."""

    ranks: Ranks
    lora: Lora
    dtype: torch.dtype
    formats: FormatLookup
    shares_experts: bool = False  # whether the packed experts are the sampler's
    unfusable: frozenset[str] = frozenset()  # projections that cannot lie in one weight with their siblings


class FrozenProjections(nn.Module):
    """This rank's shard of sibling projections, such as gate and up, with the adapter on top.

    The siblings lie one above the other in one `[experts, out, in]` weight, which stays in the checkpoint's format.
    For a dense layer, `experts` is 1. With `uses_sampler_weight` nothing is allocated or loaded, and
    `mapped_experts.py` sets `mapped` to the sampler's tensors.
    """

    def __init__(self, context: Context, projections: Sequence[Projection], split: Split = "none") -> None:
        super().__init__()
        first = projections[0]
        ranks = context.ranks
        self.projections = projections
        self.lora = context.lora
        self.experts = ranks.experts if first.experts else range(1)
        # This rank's runs of rows. A projection has several if it is made of sections.
        self.runs = [
            (p, rows)
            for p in projections
            for rows in (ranks.split_each(p.sections or (p.out_features,)) if split == "rows" else [ALL])
        ]
        self.columns = ranks.split(first.in_features) if split == "columns" else ALL
        self.heights = [len(range(p.out_features)[rows]) for p, rows in self.runs]
        self.format = context.formats(first.weight_name())
        self.uses_sampler_weight = context.shares_experts and bool(first.experts) and self.format.quantized
        self.mapped: Packed | MarlinPacked | None = None
        if self.uses_sampler_weight:
            return
        width = len(range(first.in_features)[self.columns])
        stack = self.format.empty(len(self.experts), sum(self.heights), width, context.dtype, ranks.device)
        self._buffer_names = [f"values{suffix}" for suffix in self.format.suffixes]
        for name, tensor in zip(self._buffer_names, self.format.tensors(stack), strict=True):
            self.register_buffer(name, tensor, persistent=False)

    @property
    def weight(self) -> EngineWeight:
        if not self.uses_sampler_weight:
            return self._own_weight()
        if self.mapped is None:
            raise RuntimeError(f"The sampler's {self.projections[0].name} is not mapped.")
        return self.mapped

    def _own_weight(self) -> Weight:
        return self.format.from_tensors(*(getattr(self, name) for name in self._buffer_names))

    def read(self, base: BaseWeights, expert: int) -> list[Weight]:
        """Returns one expert's runs of rows from the checkpoint."""
        return [read_for_engine(base, projection, expert, rows, self.columns) for projection, rows in self.runs]

    def load(self, base: BaseWeights) -> None:
        stack = self._own_weight()
        for index, expert in enumerate(self.experts):
            start = 0
            for shard, height in zip(self.read(base, expert), self.heights, strict=True):
                self.format.copy_into(stack, index, slice(start, start + height), shard)
                start += height

    def forward(self, x: Tensor, groups: Groups) -> Sequence[Tensor]:
        """Returns each run's `[tokens, rows]` output for `x`, which is `[tokens, in]` and sorted by expert."""
        adapters = [self.lora.slices(projection, rows, self.columns) for projection, rows in self.runs]
        return adapted_linear(x, self.weight, self.heights, adapters, groups, self.lora.spec.scale)


class Linear(nn.Module):
    """Takes the place of Megatron's column-parallel, row-parallel and replicated linears, with sequence parallelism.

    Several projections' outputs are interleaved in `interleave` groups: Megatron wants each key-value head next to
    its query heads. With `gated_head_dim`, the first one has a gate after each head's query, and Megatron wants a
    group's queries first and then its gates.
    """

    def __init__(
        self,
        *_sizes: int,
        context: Context,
        projections: Sequence[Projection],
        interleave: int = 1,
        biased: bool = False,
        gated_head_dim: int = 0,
        **_megatron: Any,
    ) -> None:
        super().__init__()
        split = projections[0].split
        together = groupby(projections, lambda p: p.name if p.name in context.unfusable else p.fused)
        self.frozen = [FrozenProjections(context, list(siblings), split) for _, siblings in together]
        self.weights = nn.ModuleList(self.frozen)
        self.gated_head_dim = gated_head_dim
        self.split = split if context.ranks.layout.tp > 1 else "none"
        self.interleave = interleave
        self.dtype = context.dtype
        heights = [height for frozen in self.frozen for height in frozen.heights]
        sizes = zip(projections, heights, strict=True) if biased else ()
        self.biases = nn.ParameterDict([(p.leaf, torch.empty(height, dtype=context.dtype)) for p, height in sizes])

    @property
    def weight(self) -> Tensor:
        """The decoded `[out, in]` matrix. Latent attention reads that of `kv_b_proj`, to fold it into its queries."""
        (frozen,) = self.frozen
        return frozen.format.decode(frozen.weight, self.dtype)[0]

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        if self.split == "rows":
            x = tensor_parallel.gather_from_sequence_parallel_region(x)
        tokens = x.flatten(0, -2)
        parts = [part for frozen in self.frozen for part in frozen(tokens, one_group(len(tokens)))]
        if self.biases:
            parts = [part + bias for part, bias in zip(parts, self.biases.values(), strict=True)]
        if self.gated_head_dim:
            parts[:1] = (half.flatten(1) for half in parts[0].unflatten(1, (-1, 2, self.gated_head_dim)).unbind(2))
        out = parts[0] if len(parts) == 1 else torch.cat([p.unflatten(1, (self.interleave, -1)) for p in parts], 2)
        out = out.reshape(*x.shape[:-1], -1)
        if self.split == "columns":
            out = tensor_parallel.reduce_scatter_to_sequence_parallel_region(out)
        return out, None


class RoutedExperts(nn.Module):
    """This rank's experts. Megatron's dispatcher hands over their tokens, sorted by expert."""

    def __init__(self, *_: Any, context: Context, projections: Sequence[Projection], **_megatron: Any) -> None:
        super().__init__()
        gate, up, down = projections
        self.gate_up = FrozenProjections(context, [gate, up])
        self.down = FrozenProjections(context, [down])

    def forward(
        self, x: Tensor, tokens_per_expert: Tensor, probs: Tensor, gather: Callable[[], Tensor] | None = None
    ) -> tuple[Tensor, None]:
        """Returns the experts' weighted outputs. `gather` makes `x` again, so that it need not be kept."""
        groups = Groups(tokens_per_expert.tolist())
        with remade(x, gather) if gather else nullcontext():
            gate, up = self.gate_up(x, groups)
        if not x.is_cpu:
            return self.down(F.silu(gate) * up * probs[:, None].to(x.dtype), groups)[0], None
        weighted = cpu_ops.swiglu(gate, up, probs)
        with remade(weighted, partial(cpu_ops.swiglu, gate.detach(), up.detach(), probs.detach())):
            return self.down(weighted, groups)[0], None
