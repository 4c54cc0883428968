"""The fused kernels that Megatron-Core offers on a GPU. None of them is ever handed a packed weight."""

import logging
import os
from typing import Any

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.experimental_attention_variant import dsa_kernels

from postrain.compat.megatron import keep_router_off_transformer_engine
from postrain.errors import PostrainError
from postrain.trainer.attention import Norm, PackedAttention

# The backend lacks this all-in-one hook. Megatron then calls the two separate ones, which is as good.
_OPTIONAL_HOOK = "run_fused_dsa_attention"

keep_router_off_transformer_engine()


class _EngineNorm:
    def __new__(cls, config: Any, hidden_size: int, eps: float, own_eps: float | None = None) -> Any:
        return transformer_engine.TENorm(config, hidden_size, own_eps or eps)


def avoid_recompiling() -> None:
    """Every pack has other lengths, and neither of these is worth a new compilation for each."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.compiler.set_stance("force_eager")  # Megatron compiles a few of the router's lines


def norm_and_attention(fused: bool, shared_prompts: bool) -> tuple[Any, Any]:
    """Transformer Engine's where it is installed, else PyTorch's. Only PyTorch's attention can share a prompt."""
    if fused and transformer_engine.HAVE_TE:
        return _EngineNorm, PackedAttention if shared_prompts else transformer_engine.TEDotProductAttention
    return Norm, PackedAttention


def _refuse_fallback(record: logging.LogRecord) -> bool:
    if "falling back" in (message := record.getMessage()) and _OPTIONAL_HOOK not in message:
        raise PostrainError(
            f"{message} Without that kernel, attention takes memory for every pair of tokens. "
            "To accept this, set trainer.fused_kernels=false and check `python -m postrain plan`."
        )
    return False


def use_sparse_kernels(settings: Any) -> None:
    """Also makes it an error if they decline a call: Megatron would fall back with nothing but a debug message."""
    settings.dsa_kernel_backend = "tilelang"
    # Or each pack with fewer tokens than the top-k would get kernels of its own, at a minute each.
    os.environ["MCORE_DSA_TILELANG_TOPK_BUCKET"] = str(settings.dsa_indexer_topk)
    logger = logging.getLogger(dsa_kernels.__name__)
    logger.setLevel(logging.DEBUG)
    logger.addFilter(_refuse_fallback)
