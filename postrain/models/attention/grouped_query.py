"""Grouped-query attention (GQA), as in Qwen3, Granite, GLM-4.5 and MiniMax."""

from collections.abc import Iterator
from dataclasses import dataclass

from postrain.models.attention.base import ActivationBytes, Attention, MicroBatch, Shapes
from postrain.models.projection import Projection


@dataclass(frozen=True)
class GroupedQueryAttention(Attention):
    """Attention in which `heads // kv_heads` query heads share each head of keys and values."""

    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    softmax_scale: float | None = None  # None means 1 / sqrt(head_dim)
    qkv_bias: bool = False
    rotary_share: float = 1.0  # of each head
    norm_across_heads: bool = False  # whether `qk_norm` takes all heads as one vector
    output_gate: bool = False  # `q_proj` has a gate after each head's query, whose sigmoid weights the head's output

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        queries = self.heads * self.head_dim * (2 if self.output_gate else 1)
        keys = self.kv_heads * self.head_dim
        yield Projection(parent, "q_proj", queries, hidden, target="q_proj", split="rows", fused="qkv")
        for leaf in ("k_proj", "v_proj"):
            yield Projection(
                parent, leaf, keys, hidden, target=leaf, split="rows", fused="qkv", max_shards=self.kv_heads
            )
        yield Projection(parent, "o_proj", hidden, self.output_width, target="o_proj", split="columns")

    def plain_tensors(self, hidden: int, layer: int) -> Shapes:
        heads = {"q": self.heads, "k": self.kv_heads} if self.norm_across_heads else {"q": 1, "k": 1}
        norms = {f"{side}_norm.weight": (count * self.head_dim,) for side, count in heads.items() if self.qk_norm}
        biased = [p for p in self.projections("", hidden, layer) if self.qkv_bias and p.fused]
        return {**norms, **{f"{projection.leaf}.bias": (projection.out_features,) for projection in biased}}

    @property
    def output_width(self) -> int:
        return self.heads * self.head_dim

    def trainer_tp_fault(self, tp: int) -> str | None:
        return f"trainer.tp must divide the {self.kv_heads} key-value heads" if self.kv_heads % tp else None

    def rollout_tp_fault(self, tp: int) -> str | None:
        if max(self.kv_heads, tp) % min(self.kv_heads, tp):
            return f"{tp} neither divides nor is a multiple of the {self.kv_heads} key-value heads"
        return None

    def _local_key_width(self, tp: int) -> int:
        return max(1, self.kv_heads // tp) * self.head_dim

    def cache_bytes_per_token(self, layers: int, tp: int, value_bytes: int, gpu: bool) -> int:
        return layers * 2 * self._local_key_width(tp) * value_bytes

    def activation_bytes(self, batch: MicroBatch) -> ActivationBytes:
        queries = self.heads // batch.tp * self.head_dim
        keys = self._local_key_width(batch.tp)
        core = 2 * (queries + keys) * batch.value_bytes
        normed = 4 * (queries + keys) * self.qk_norm
        inputs = (batch.hidden + queries * (3 if self.output_gate else 1)) * batch.value_bytes
        return ActivationBytes(kept=batch.tokens * (core + normed + inputs), working=2 * batch.tokens * core)

    @property
    def can_share_prompts(self) -> bool:
        return True

    def uses_flashinfer_downloads(self, has_cubin_package: bool) -> bool:
        # Offline, vLLM takes other kernels, unless it sees this package. FlashInfer ignores one of another release.
        return has_cubin_package
