"""A linear layer of a model: the unit that is quantized, split among ranks and given a LoRA adapter."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

GATED_MLP = ("gate_proj", "up_proj", "down_proj")

# How tensor parallelism divides an `[out, in]` weight: by rows (Megatron's and vLLM's column-parallel linear), by
# columns (their row-parallel one), or not at all.
Split = Literal["rows", "columns", "none"]


@dataclass(frozen=True)
class Projection:
    """A linear layer with an `[out_features, in_features]` weight, under its Hugging Face name.

    With `experts`, it stands for that layer in every routed expert:

        >>> up = Projection("model.layers.3.mlp.experts", "up_proj", 2048, 6144, target="experts", experts=256)
        >>> up.module(7)
        'model.layers.3.mlp.experts.7.up_proj'
    """

    parent: str
    leaf: str
    out_features: int
    in_features: int
    _: KW_ONLY
    target: str  # the entry of `lora.targets` that selects it
    experts: int = 0
    split: Split = "none"  # the trainer keeps each routed expert whole, whatever this says
    max_shards: int | None = None  # with more ranks than this, neighbours hold the same shard
    sections: tuple[int, ...] = ()  # the heights of stacked parts, if tensor parallelism splits each by itself
    fused: str | None = None  # vLLM joins the siblings that share this label
    absorbed: bool = False  # vLLM folds it into attention, from a decoded copy
    # Whether the weight may be quantized: yes, only in others' checkpoints (`quantize` leaves it alone), or never.
    quantization: Literal["allowed", "read_only", "refused"] = "allowed"

    @property
    def name(self) -> str:
        return f"{self.parent}.{self.leaf}" if self.parent else self.leaf

    def module(self, expert: int) -> str:
        """Returns the module's name in one expert. A dense layer ignores `expert`."""
        return f"{self.parent}.{expert}.{self.leaf}" if self.experts else self.name

    def modules(self) -> list[str]:
        return [self.module(expert) for expert in range(self.experts or 1)]

    def weight_name(self, expert: int = 0) -> str:
        return f"{self.module(expert)}.weight"

    def shards(self, tp: int) -> int:
        """Returns how many different parts of the weight `tp` tensor-parallel ranks hold."""
        return 1 if self.split == "none" else min(tp, self.max_shards or tp)
