"""The linear layers that postrain puts into Megatron's model: a frozen weight, packed or not, plus the adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from postrain.models.projection import Projection, Split
from postrain.models.weights import BaseWeights
from postrain.nvfp4.checkpoint import ALL
from postrain.nvfp4.codec import BLOCK, Packed, Weight
from postrain.nvfp4.groups import Groups, one_group
from postrain.nvfp4.ops import dequantize, grouped_linear
from postrain.trainer.lora import Lora
from postrain.trainer.ranks import Ranks


@dataclass(frozen=True)
class Context:
    """What all layers of one rank's model share."""

    ranks: Ranks
    lora: Lora
    dtype: torch.dtype
    is_packed: Callable[[str], bool]


class Frozen(nn.Module):
    """This rank's part of sibling projections, one above the other: `[experts, out, in]`, in the checkpoint's bytes."""

    values: Tensor
    block_scales: Tensor
    global_scale: Tensor

    def __init__(self, context: Context, projections: Sequence[Projection], split: Split = "none") -> None:
        super().__init__()
        first = projections[0]
        ranks = context.ranks
        self.projections = projections
        self.lora = context.lora
        self.experts = ranks.experts if first.experts else range(1)
        self.rows = [ranks.split(p.out_features) if split == "rows" else ALL for p in projections]
        self.columns = ranks.split(first.in_features) if split == "columns" else ALL
        self.heights = [len(range(p.out_features)[rows]) for p, rows in zip(projections, self.rows, strict=True)]
        self.packed = context.is_packed(f"{first.module(0)}.weight")
        count = len(self.experts)
        height = sum(self.heights)
        width = len(range(first.in_features)[self.columns])

        def allocate(name: str, dtype: torch.dtype, *shape: int) -> None:
            self.register_buffer(name, torch.empty(shape, dtype=dtype, device=ranks.device), persistent=False)

        if self.packed:
            allocate("values", torch.uint8, count, height, width // 2)
            allocate("block_scales", torch.float8_e4m3fn, count, height, width // BLOCK)
            allocate("global_scale", torch.float32, count)
        else:
            allocate("values", context.dtype, count, height, width)

    def sources(self) -> list[str]:
        return [f"{projection.module(expert)}.weight" for expert in self.experts for projection in self.projections]

    def load(self, base: BaseWeights) -> None:
        names = iter(self.sources())
        for i in range(len(self.experts)):
            start = 0
            for rows, height in zip(self.rows, self.heights, strict=True):
                weight = base.read(next(names), rows, self.columns)
                target = slice(start, start + height)
                if isinstance(weight, Packed):
                    self.values[i, target] = weight.codes
                    self.block_scales[i, target] = weight.block_scales
                    self.global_scale[i] = weight.global_scale  # siblings share it; see check_fused_scales
                else:
                    self.values[i, target] = weight
                start += height

    @property
    def weight(self) -> Weight:
        return Packed(self.values, self.block_scales, self.global_scale) if self.packed else self.values

    def forward(self, x: Tensor, groups: Groups) -> list[Tensor]:
        """The output of each projection for `x` of shape `[tokens, in]`."""
        outputs = grouped_linear(x, self.weight, groups).split(self.heights, dim=1)
        return [
            self.lora.add(out, x, projection, groups, rows, self.columns)
            for out, projection, rows in zip(outputs, self.projections, self.rows, strict=True)
        ]


class Linear(nn.Module):
    """Takes the place of Megatron's column-parallel, row-parallel and replicated linears, with sequence parallelism.

    Several projections' outputs are interleaved in `interleave` groups: Megatron wants each key-value head next to
    its query heads.
    """

    def __init__(
        self,
        *_sizes: int,
        context: Context,
        projections: Sequence[Projection],
        interleave: int = 1,
        biased: bool = False,
        **_megatron: Any,
    ) -> None:
        super().__init__()
        split = projections[0].split
        self.frozen = Frozen(context, projections, split)
        self.split = split if context.ranks.layout.tp > 1 else "none"
        self.interleave = interleave
        self.dtype = context.dtype
        sizes = zip(projections, self.frozen.heights, strict=True) if biased else ()
        self.biases = nn.ParameterDict({p.leaf: torch.empty(height, dtype=context.dtype) for p, height in sizes})

    @property
    def weight(self) -> Tensor:
        """Latent attention folds `kv_b_proj` into its queries and outputs, and so reads that matrix itself."""
        weight = self.frozen.weight
        return (dequantize(weight, self.dtype) if isinstance(weight, Packed) else weight)[0]

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        if self.split == "rows":
            x = tensor_parallel.gather_from_sequence_parallel_region(x)
        tokens = x.flatten(0, -2)
        parts = self.frozen(tokens, one_group(len(tokens)))
        if self.biases:
            parts = [part + self.biases[p.leaf] for part, p in zip(parts, self.frozen.projections, strict=True)]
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
        self.gate_up = Frozen(context, [gate, up])
        self.down = Frozen(context, [down])

    def forward(self, x: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        groups = Groups(tokens_per_expert.tolist())
        gate, up = self.gate_up(x, groups)
        (out,) = self.down(F.silu(gate) * up * probs[:, None].to(x.dtype), groups)
        return out, None
