"""Rotary position embeddings in one pass. vLLM's own form for a CPU takes some thirty operations."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from postrain.cpu_kernels.rowwise import rotate

_GENERAL_FORM = RotaryEmbedding.forward_native


def _rotate(rope: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Rotates `[tokens, heads * head_dim]` queries and keys in place, as on a GPU. Other layouts are left to vLLM."""
    if key is None or not rope.is_neox_style or (positions.dim(), query.dim(), key.dim()) != (1, 2, 2):
        return _GENERAL_FORM(rope, positions, query, key)
    cos_sin = rope._match_cos_sin_cache_dtype(query).index_select(0, positions)
    rotate(query, cos_sin, rope.head_size)
    rotate(key, cos_sin, rope.head_size)
    return query, key


def install() -> None:
    RotaryEmbedding.forward_native = _rotate
