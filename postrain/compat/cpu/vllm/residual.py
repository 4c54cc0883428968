"""Keeps the residual stream in float32. With routing replay, that halves the mismatch in bfloat16."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

from postrain.cpu_kernels.rowwise import rms_norm


def _rms_norm(norm: Any, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x.float() + residual
    out = rms_norm(total, norm.weight, norm.variance_epsilon, zero_centered=isinstance(norm, GemmaRMSNorm))
    return out if residual is None else (out, total)


def upcast_embeddings(model: Any) -> None:
    """Makes the embedding return float32, as its output is the first layer's residual."""
    text_model = getattr(model, "language_model", model)
    text_model.model.embed_tokens.register_forward_hook(lambda _module, _inputs, out: out.float())


def install() -> None:
    """Replaces vLLM's RMS norms, which also add the residual, and round that sum to the model's type."""
    RMSNorm.forward_native = _rms_norm
    GemmaRMSNorm.forward_native = _rms_norm
