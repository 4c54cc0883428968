"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

from collections.abc import Iterator
from dataclasses import dataclass

from postrain.models.attention.base import ActivationBytes, Attention, MicroBatch, Shapes
from postrain.models.projection import Projection

_FLASHINFER_SIZES = (512, 64)  # the only latent and rotary widths that FlashInfer has kernels for


@dataclass(frozen=True)
class Yarn:
    """The settings of YaRN, which stretches RoPE to `factor` times the positions that a model was trained on."""

    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Attention whose queries, keys and values are projected up from low-rank latents.

    A head's query and key are `nope_dim + rope_dim` wide, and its value `v_dim`. The cache holds only each token's
    `kv_rank` latent, and the `rope_dim` part of the key that all heads share.
    """

    q_rank: int
    kv_rank: int
    nope_dim: int  # without rotary positions
    rope_dim: int
    v_dim: int
    latent_norm_eps: float
    yarn: Yarn | None = None

    @property
    def cached_width(self) -> int:
        return self.kv_rank + self.rope_dim

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        queries = self.heads * (self.nope_dim + self.rope_dim)
        keys_and_values = self.heads * (self.nope_dim + self.v_dim)
        for leaf, height in (("q_a_proj", self.q_rank), ("kv_a_proj_with_mqa", self.cached_width)):
            yield Projection(parent, leaf, height, hidden, target=leaf, fused="qkv_a")
        yield Projection(parent, "q_b_proj", queries, self.q_rank, target="q_b_proj", split="rows")
        yield Projection(
            parent, "kv_b_proj", keys_and_values, self.kv_rank, target="kv_b_proj", split="rows", absorbed=True
        )
        yield Projection(parent, "o_proj", hidden, self.output_width, target="o_proj", split="columns")

    def plain_tensors(self, hidden: int, layer: int) -> Shapes:
        return {"q_a_layernorm.weight": (self.q_rank,), "kv_a_layernorm.weight": (self.kv_rank,)}

    @property
    def output_width(self) -> int:
        return self.heads * self.v_dim

    def cache_bytes_per_token(self, layers: int, tp: int, value_bytes: int, gpu: bool) -> int:
        return layers * self.cached_width * value_bytes  # every rank keeps all of them

    def activation_bytes(self, batch: MicroBatch) -> ActivationBytes:
        heads = self.heads // batch.tp
        # The values are padded to the keys' width.
        core = 4 * heads * (self.nope_dim + self.rope_dim) * batch.value_bytes
        others = batch.hidden // batch.tp + 3 * (self.q_rank + self.kv_rank) + heads * self.v_dim
        return ActivationBytes(kept=batch.tokens * (core + others * batch.value_bytes), working=batch.tokens * core)

    @property
    def can_share_prompts(self) -> bool:
        return True

    def uses_flashinfer_downloads(self, has_cubin_package: bool) -> bool:
        return (self.kv_rank, self.rope_dim) == _FLASHINFER_SIZES

    def vllm_norm_eps(self) -> dict[str, float]:
        return dict.fromkeys(("q_a_layernorm", "kv_a_layernorm"), self.latent_norm_eps)
