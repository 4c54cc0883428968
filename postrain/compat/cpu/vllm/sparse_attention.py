"""Latent attention over all keys, or those that an indexer picks. That is FP8 on a GPU, and not quantized here."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

from postrain.compat.cpu.vllm import attention


class TorchMLAImpl(MLAAttentionImpl):
    """Computes latent attention in its absorbed form. The cache is `[blocks, slots, latent and rotary part]`."""

    is_sparse = True  # also without an indexer: vLLM then wants no second kernel for prefill
    supports_dense_mha_prefill = False
    do_kv_cache_update = CPUMLAImpl.do_kv_cache_update

    def __init__(self, *, scale: float, kv_lora_rank: int, topk_indices_buffer: Tensor | None = None, **_: Any) -> None:
        self.scale = scale
        self.latent_width = kv_lora_rank
        self.picked = topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """Does nothing: there is no second stream to tell."""

    def forward_mqa(
        self, query: Tensor | tuple[Tensor, ...], cache: Tensor, metadata: attention.TorchAttentionMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        query = query if isinstance(query, Tensor) else torch.cat(query, -1)
        output = query.new_empty(*query.shape[:2], self.latent_width)
        for batch in metadata.batches:
            keys = cache[batch.blocks, batch.slots].float()
            allowed = batch.visible
            if self.picked is not None:
                picked = self.picked[batch.tokens, : keys.shape[1]].long()
                allowed = allowed & torch.zeros_like(allowed).scatter_(2, picked, True)
            scores = torch.einsum("rthd,rkd->rthk", query[batch.tokens].float(), keys) * self.scale
            weights = scores.masked_fill_(~allowed[:, :, None], -torch.inf).softmax(-1)
            mixed = torch.einsum("rthk,rkd->rthd", weights, keys[..., : self.latent_width])
            output[batch.tokens] = mixed.to(output.dtype)
        return output, None


class TorchMLABackend(attention.TorchAttentionBackend):
    """Tells vLLM to compute latent attention (MLA) with `TorchMLAImpl`."""

    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return TorchMLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class IndexerCache(deepseek_v2.DeepseekV32IndexerCache):
    """Holds the indexer's keys in the model's type. The base class holds them as FP8 bytes."""

    def __init__(self, *, dtype: torch.dtype, **kwargs: Any) -> None:
        super().__init__(dtype=torch.get_default_dtype(), **kwargs)

    def get_attn_backend(self) -> type:
        return TorchMLABackend


class Indexer(nn.Module):
    """Writes each token's best keys into the buffer that attention reads, in this layer and those that share it."""

    def __init__(self, cache: IndexerCache, _block: int, _format: str, top_k: int, *others: Any) -> None:
        super().__init__()
        self.cache = cache
        self.top_k = top_k
        self.picked = others[-1]

    def forward(self, _hidden: Tensor, query: Tensor, key: Tensor, head_weights: Tensor) -> Tensor:
        by_layer = get_forward_context().attn_metadata
        if by_layer is None:
            return self.picked
        metadata = by_layer[self.cache.prefix]
        cache = self.cache.kv_cache[..., : key.shape[-1]]
        (tokens,) = torch.where(metadata.slot_mapping >= 0)  # a dummy batch's have no place
        places = metadata.slot_mapping[tokens]
        block_size = cache.shape[1]
        cache[places // block_size, places % block_size] = key[tokens].to(cache.dtype)
        for batch in metadata.batches:
            keys = cache[batch.blocks, batch.slots].float()
            affinity = torch.einsum("rthd,rkd->rthk", query[batch.tokens].float(), keys).relu_()
            scores = torch.einsum("rthk,rth->rtk", affinity, head_weights[batch.tokens].float())
            count = min(self.top_k, keys.shape[1])
            self.picked[batch.tokens, :count] = scores.masked_fill_(~batch.visible, -torch.inf).topk(count)[1].int()
        return self.picked


def _leave_unquantized(x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    return x, torch.ones(len(x), 1)


def install() -> None:
    """Replaces the parts of the indexer that need FP8 kernels for CUDA, in the module that defines the model."""
    deepseek_v2.DeepseekV32IndexerCache = IndexerCache
    deepseek_v2.SparseAttnIndexer = Indexer
    deepseek_v2.per_token_group_quant_fp8 = _leave_unquantized
