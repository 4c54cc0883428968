"""Which kernels a model can run on."""

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture, GroupedQueryAttention, SparseLatentAttention

_TOPK_MULTIPLE = 128


def require_gpu_kernels(config: Config, architecture: Architecture) -> None:
    """vLLM would refuse these only after it has started, and in its own terms."""
    if config.model.dtype != "bfloat16":
        raise PostrainError(
            f"vLLM has no NVFP4 or LoRA kernels for model.dtype={config.model.dtype} on a GPU. "
            "Set model.dtype=bfloat16, or cluster.device=cpu."
        )
    attention = architecture.attention
    if isinstance(attention, SparseLatentAttention) and attention.index_topk % _TOPK_MULTIPLE:
        raise PostrainError(
            f"This model's index_topk is {attention.index_topk}, and on a GPU vLLM's sparse attention needs "
            f"a multiple of {_TOPK_MULTIPLE}. Set cluster.device=cpu."
        )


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
