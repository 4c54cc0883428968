"""Latent attention made sparse by an indexer: DeepSeek sparse attention (DSA), as in GLM-5 and DeepSeek-V3.2."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from postrain.models.attention.base import ActivationBytes, MicroBatch, Shapes
from postrain.models.attention.latent import LatentAttention
from postrain.models.projection import Projection

_TILELANG_SIZES = (512, 64)  # the only latent and rotary widths that Megatron's sparse kernels are written for
INDEXER_BLOCK_TOKENS = 8192  # the queries that Megatron's fused indexer scores at a time
_VLLM_TOPK_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(LatentAttention):
    """Latent attention over the `index_topk` keys that a small indexer picks for each query.

    A layer without an indexer reuses the choice of the last layer that has one.
    """

    index_heads: int
    index_dim: int
    index_topk: int
    has_indexer: tuple[bool, ...]  # for each layer
    index_rope_interleaved: bool = True  # whether the indexer rotates neighbours, or the two halves of its rotary part

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        yield from super().projections(parent, hidden, layer)
        if self.has_indexer[layer]:
            indexer = f"{parent}.indexer"
            queries = self.index_heads * self.index_dim
            yield Projection(indexer, "wq_b", queries, self.q_rank, target="wq_b", quantization="read_only")
            # vLLM fuses this one with weights_proj, which is plain.
            yield Projection(indexer, "wk", self.index_dim, hidden, target="wk", quantization="refused")

    def plain_tensors(self, hidden: int, layer: int) -> Shapes:
        shapes = super().plain_tensors(hidden, layer)
        if self.has_indexer[layer]:
            shapes["indexer.k_norm.weight"] = (self.index_dim,)
            shapes["indexer.k_norm.bias"] = (self.index_dim,)
            shapes["indexer.weights_proj.weight"] = (self.index_heads, hidden)
        return shapes

    def first_layers(self, count: int) -> Self:
        return replace(self, has_indexer=self.has_indexer[:count])

    def can_start_stage(self, layer: int) -> bool:
        """A layer that borrows an indexer's choice must be on the same stage as the layer it borrows from."""
        return self.has_indexer[layer]

    def cache_bytes_per_token(self, layers: int, tp: int, value_bytes: int, gpu: bool) -> int:
        # The indexer's keys are FP8 on a GPU, with a float32 scale per 128.
        index_key = (self.index_dim + self.index_dim // 128 * 4) * (1 if gpu else value_bytes)
        return super().cache_bytes_per_token(layers, tp, value_bytes, gpu) + sum(self.has_indexer) * index_key

    def activation_bytes(self, batch: MicroBatch) -> ActivationBytes:
        tokens = batch.tokens
        size = batch.value_bytes
        heads = self.heads // batch.tp
        rows = tokens // batch.tp  # the tokens for which this rank runs the indexer, and all heads
        latent = self.cached_width
        kept = tokens * (batch.hidden // batch.tp + 3 * self.q_rank + heads * (self.kv_rank + self.v_dim)) * size
        kept += tokens * heads * (self.nope_dim + self.rope_dim + latent) * size  # queries, plain and absorbed
        if batch.fused_kernels and self.has_sparse_kernels:
            core = rows * max(16, self.heads) * (latent + self.kv_rank) * size + 4 * rows * self.index_topk
            return ActivationBytes(kept + core, max(2 * core, 8 * min(rows, INDEXER_BLOCK_TOKENS) * tokens))
        scores = heads * tokens * tokens
        core = 4 * tokens * heads * latent + (9 + size) * scores
        return ActivationBytes(kept + core, max(16 * scores, 8 * self.index_heads * rows * tokens - core))

    def bytes_kept_despite_recompute(self, batch: MicroBatch, layer: int) -> int:
        """Counts the positions of the keys that the layer's indexer picked for this rank's tokens."""
        size = 4 if batch.fused_kernels and self.has_sparse_kernels else 8
        chosen = batch.tokens // batch.tp * min(batch.tokens, self.index_topk)
        return size * chosen if self.has_indexer[layer] else 0

    def sampler_buffer_bytes(self) -> int:
        """The line goes through what the simulated B200 holds with 4 and with 78 layers of GLM-5.2."""
        return 650_000_000 + 17_000_000 * len(self.has_indexer)

    def flops_per_token(self, layers: int, context: int) -> int:
        """The kernels work on latents, and go through all `index_topk` places even where fewer keys exist."""
        core = 2 * self.heads * self.index_topk * (self.cached_width + self.kv_rank)
        return layers * core + sum(self.has_indexer) * 2 * self.index_heads * self.index_dim * context

    def cache_bytes_read(self, layers: int, tp: int, value_bytes: int, context: int) -> int:
        """The indexers read all their keys, and attention only the latents that they have picked."""
        unpicked = max(0, context - self.index_topk) * layers * self.cached_width * value_bytes
        return super().cache_bytes_read(layers, tp, value_bytes, context) - unpicked

    @property
    def has_sparse_kernels(self) -> bool:
        return (self.kv_rank, self.rope_dim) == _TILELANG_SIZES

    def gpu_fault(self) -> str | None:
        if self.index_topk % _VLLM_TOPK_MULTIPLE:
            return (
                f"This model's index_topk is {self.index_topk}, and on a GPU vLLM's sparse attention needs "
                f"a multiple of {_VLLM_TOPK_MULTIPLE}."
            )
        return None

    def min_test_context(self) -> int:
        """The indexer only chooses among keys once there are more than it keeps."""
        return 2 * self.index_topk
