"""Patches that Megatron-Core needs on every device."""

from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils


def allow_latent_attention_without_transformer_engine() -> None:
    """Without Transformer Engine this type is None, which Megatron's latent attention hands to isinstance()."""
    multi_latent_attention.QuantizedTensor = multi_latent_attention.QuantizedTensor or ()


def keep_router_off_transformer_engine() -> None:
    """Where Transformer Engine is installed, the router would use its GEMM, even for tensors on a CPU."""
    moe_utils.te_general_gemm = None
