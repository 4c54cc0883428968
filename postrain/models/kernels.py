"""Which of the trainer's faster paths a model can take."""

from postrain.config import Config
from postrain.models.architecture import Architecture, GroupedQueryAttention, SparseLatentAttention


def uses_fused_kernels(config: Config, gpu: bool) -> bool:
    return gpu and config.trainer.fused_kernels and config.model.dtype == "bfloat16"


def uses_sparse_kernels(config: Config, architecture: Architecture, gpu: bool) -> bool:
    """Megatron's tilelang kernels are written for one size of latent."""
    attention = architecture.attention
    sized = isinstance(attention, SparseLatentAttention) and (attention.kv_rank, attention.rope_dim) == (512, 64)
    return sized and uses_fused_kernels(config, gpu)


def shares_prompts(config: Config, architecture: Architecture) -> bool:
    """Megatron's latent attention finds its own rotary positions, for sequences that lie side by side."""
    return config.trainer.share_prompts and isinstance(architecture.attention, GroupedQueryAttention)
