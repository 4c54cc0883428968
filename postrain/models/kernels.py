"""Which kernels a model can run on."""

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture


def require_gpu_kernels(config: Config, architecture: Architecture) -> None:
    """Refuses a run that vLLM has no GPU kernels for. vLLM would do so only after starting, and in its own terms."""
    if config.model.dtype != "bfloat16":
        raise PostrainError(
            f"vLLM has no NVFP4 or LoRA kernels for model.dtype={config.model.dtype} on a GPU. "
            "Set model.dtype=bfloat16, or cluster.device=cpu."
        )
    if fault := architecture.attention.gpu_fault():
        raise PostrainError(f"{fault} Set cluster.device=cpu.")


def uses_fused_kernels(config: Config, gpu: bool) -> bool:
    return gpu and config.trainer.fused_kernels and config.model.dtype == "bfloat16"


def uses_sparse_kernels(config: Config, architecture: Architecture, gpu: bool) -> bool:
    return architecture.attention.has_sparse_kernels and uses_fused_kernels(config, gpu)


def shares_prompts(config: Config, architecture: Architecture) -> bool:
    return config.trainer.share_prompts and architecture.attention.can_share_prompts
