"""The fused kernels that Megatron-Core offers on a GPU. None of them is ever handed a packed weight."""

import os
from typing import Any

import torch
from megatron.core.extensions import transformer_engine

from postrain.compat.megatron import (
    keep_router_off_transformer_engine,
    keep_sparse_attention_output,
    refuse_sparse_attention_fallback,
)
from postrain.trainer.attention import Norm, PackedAttention

keep_router_off_transformer_engine()


class _TransformerEngineNorm:
    """Builds Transformer Engine's norm from the arguments that `Norm` takes."""

    def __new__(cls, config: Any, hidden_size: int, eps: float, own_eps: float | None = None) -> Any:
        return transformer_engine.TENorm(config, hidden_size, own_eps or eps)


def avoid_recompiling() -> None:
    """Turns off cuDNN's attention and `torch.compile`. Both would compile again for each pack's lengths."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.compiler.set_stance("force_eager")  # Megatron compiles a few of the router's lines


def norm_and_attention(fused: bool, shared_prompts: bool) -> tuple[Any, Any]:
    """Returns the classes of the norm and the attention kernel for Megatron's layer spec.

    With `fused` they are Transformer Engine's if it is installed. Only PyTorch's attention can share a prompt.
    """
    if fused and transformer_engine.HAVE_TE:
        return _TransformerEngineNorm, PackedAttention if shared_prompts else transformer_engine.TEDotProductAttention
    return Norm, PackedAttention


def use_sparse_kernels(settings: Any) -> None:
    """Selects tilelang's kernels for sparse attention in Megatron's config, and makes it an error if they decline."""
    settings.dsa_kernel_backend = "tilelang"
    # Or each pack with fewer tokens than the top-k would get kernels of its own, at a minute each.
    os.environ["MCORE_DSA_TILELANG_TOPK_BUCKET"] = str(settings.dsa_indexer_topk)
    refuse_sparse_attention_fallback()
    keep_sparse_attention_output()
