"""Causal attention over vLLM's paged KV cache."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout


@dataclass(frozen=True)
class RequestBatch:
    """The requests that have equally many new tokens, and so are one attention call."""

    tokens: Tensor  # [requests, new tokens]: rows of the step's flat tensors
    blocks: Tensor  # [requests, keys], as is `slots`: where the cache has each key
    slots: Tensor
    visible: Tensor  # [requests, new tokens, keys]


@dataclass(frozen=True)
class TorchAttentionMetadata:
    """What every attention layer needs to know of one step."""

    batches: list[RequestBatch]
    slot_mapping: Tensor
    num_actual_tokens: int
    # Latent attention reads these. Reporting every token as a decode selects its absorbed form throughout.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0


class TorchAttentionMetadataBuilder(AttentionMetadataBuilder):
    """Divides a step's requests into batches, and finds their keys in the cache, once for all layers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in the base class

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TorchAttentionMetadata:
        step = common_attn_metadata
        block_size = self.kv_cache_spec.block_size
        bounds = step.query_start_loc[: step.num_reqs + 1].long()
        counts = bounds.diff()
        batches = []
        for count in sorted(set(counts.tolist()) - {0}):
            (requests,) = torch.where(counts == count)
            lengths = step.seq_lens[requests, None].long()
            new = torch.arange(count)
            keys = torch.arange(int(lengths.max()))
            # Shorter requests repeat their last key: a masked NaN from unwritten memory would still spread.
            written = keys.minimum(lengths - 1)
            batches.append(
                RequestBatch(
                    tokens=bounds[requests, None] + new,
                    blocks=step.block_table_tensor[requests[:, None], written // block_size].long(),
                    slots=written % block_size,
                    visible=keys <= (lengths - count + new)[..., None],
                )
            )
        return TorchAttentionMetadata(
            batches, step.slot_mapping, step.num_actual_tokens, step.num_reqs, step.num_actual_tokens
        )


class TorchAttentionImpl(AttentionImpl):
    """Runs PyTorch's attention on each batch. The cache is `[blocks, key-value heads, slots, key and value]`."""

    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = "auto"

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
        (tokens,) = torch.where(slot_mapping >= 0)
        places = slot_mapping[tokens]
        block_size = cache.shape[2]
        cache[places // block_size, :, places % block_size] = torch.cat([key[tokens], value[tokens]], -1)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        metadata: TorchAttentionMetadata | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        sharing = self.num_heads // self.num_kv_heads
        for batch in metadata.batches if metadata else ():
            heads, size, width = cache.shape[1:]
            rows = (batch.blocks[:, None] * heads + torch.arange(heads)[:, None]) * size + batch.slots[:, None]
            keys, values = F.embedding(rows, cache.view(-1, width)).float().chunk(2, -1)
            # The heads that share a key-value head count as further queries of it, so its keys are read once.
            queries = query[batch.tokens].float().unflatten(2, (-1, sharing)).permute(0, 2, 3, 1, 4)
            mask = batch.visible.repeat(1, sharing, 1)[:, None]
            mixed = F.scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=self.scale)
            output[batch.tokens] = mixed.reshape(queries.shape).permute(0, 3, 1, 2, 4).flatten(2, 3).to(output.dtype)
        return output


class TorchAttentionBackend(AttentionBackend):
    """Tells vLLM which classes compute attention, and how they want the cache laid out."""

    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.bfloat16, torch.float32)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return TorchAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TorchAttentionMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)
