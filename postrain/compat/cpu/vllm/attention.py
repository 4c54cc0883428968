"""Causal attention over vLLM's paged KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout

from postrain.cpu_kernels.attention import Sequences, attend
from postrain.cpu_kernels.rowwise import store

_ROOM_STEP = 128  # keys


@dataclass(frozen=True)
class RequestBatch:
    """The requests that have equally many new tokens, and so are one attention call."""

    tokens: Tensor  # [requests, new tokens]: rows of the step's flat tensors
    blocks: Tensor  # [requests, keys], as is `slots`: where the cache has each key
    slots: Tensor
    visible: Tensor  # [requests, new tokens, keys]


@dataclass
class TorchAttentionMetadata:
    """What every attention layer needs to know of one step. Each kind of attention works out its part once."""

    step: Any
    block_size: int
    heads: int  # of keys and values
    slot_mapping: Tensor
    num_actual_tokens: int
    # Latent attention reads these. Reporting every token as a decode selects its absorbed form throughout.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0

    @cached_property
    def sequences(self) -> Sequences:
        """The requests, with the row of each key in `cache.view(-1, width)` for the first head.

        All have equally much room for keys, which grows by `_ROOM_STEP`, so that one graph serves many steps.
        """
        bounds = self.step.query_start_loc[: self.step.num_reqs + 1].long().numpy()
        lengths = self.step.seq_lens[: self.step.num_reqs].long().numpy()
        room = -(-lengths.max(initial=1).item() // _ROOM_STEP) * _ROOM_STEP
        keys = np.arange(room)
        table = self.step.block_table_tensor[: len(lengths)].numpy()
        blocks = table.take(keys // self.block_size, axis=1, mode="clip").astype(np.int64)
        rows = blocks * self.heads * self.block_size + keys % self.block_size
        spans = np.stack([bounds[:-1], np.diff(bounds), room * np.arange(len(lengths)), lengths], 1)
        return Sequences(spans, rows.ravel(), room)

    @cached_property
    def slots(self) -> np.ndarray:
        """Where each new token's key and value go, counted through all blocks."""
        return self.slot_mapping.numpy().copy()

    @property
    def only_decodes(self) -> bool:
        """Whether each request has one new token."""
        return self.step.num_reqs == self.num_actual_tokens

    def has_room_for(self, other: "TorchAttentionMetadata") -> bool:
        """Says whether this decoding step's launches are fit for another, which may have fewer requests and keys."""
        return len(other.slots) <= len(self.slots) and other.sequences.room <= self.sequences.room

    def refill(self, other: "TorchAttentionMetadata") -> None:
        """Puts that step's values into this one's arrays, at which a graph points. The other requests become empty."""
        requests = len(other.slots)
        self.slots[:requests] = other.slots
        self.slots[requests:] = -1
        self.sequences.spans[:requests] = other.sequences.spans
        self.sequences.spans[requests:] = 0
        self.sequences.places[: len(other.sequences.places)] = other.sequences.places

    @cached_property
    def batches(self) -> list[RequestBatch]:
        step = self.step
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
                    blocks=step.block_table_tensor[requests[:, None], written // self.block_size].long(),
                    slots=written % self.block_size,
                    visible=keys <= (lengths - count + new)[..., None],
                )
            )
        return batches


class TorchAttentionMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # abstract in the base class

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TorchAttentionMetadata:
        step = common_attn_metadata
        spec = self.kv_cache_spec
        counts = step.num_actual_tokens, step.num_reqs, step.num_actual_tokens
        return TorchAttentionMetadata(step, spec.block_size, spec.num_kv_heads, step.slot_mapping, *counts)


class TorchAttentionImpl(AttentionImpl):
    """Runs postrain's attention kernel on the cache, which is `[blocks, key-value heads, slots, key and value]`."""

    def __init__(self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = "auto"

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
        if metadata:
            store(key, value, cache, metadata.slots)
            keys, values = _keys_and_values(cache)
            attend(query, keys, values, metadata.sequences, self.scale, output)
        return output


def _keys_and_values(cache: Tensor) -> tuple[Tensor, ...]:
    """Returns views that have each row of the flat cache, with the same token's rows of the other heads."""
    blocks, heads, slots, width = cache.shape
    rows = (blocks * heads - heads + 1) * slots
    return cache.as_strided((rows, heads, width), (width, slots * width, 1)).chunk(2, 2)


class TorchAttentionBackend(AttentionBackend):
    """Tells vLLM which classes compute attention, and how they want the cache laid out."""

    forward_includes_kv_cache_update = True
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
