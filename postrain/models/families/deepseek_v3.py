"""DeepSeek-V3 and R1: latent attention over all keys, with YaRN."""

from typing import Any

from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.models.attention.latent import LatentAttention, Yarn
from postrain.models.families.fields import (
    FOLDED_TARGETS,
    SIGMOID_ROUTING,
    common_fields,
    latent_fields,
    sigmoid_experts,
)


def _yarn(rope: dict[str, Any]) -> Yarn | None:
    if rope.get("rope_type") != "yarn":
        return None
    # Otherwise transformers, vLLM and Megatron each fill in or ignore something else.
    stated = all(rope.get(key) for key in ("factor", "mscale", "mscale_all_dim"))
    if not stated or rope.get("attention_factor") or not rope.get("truncate", True):
        raise PostrainError(
            "config.json: YaRN needs factor, mscale and mscale_all_dim, and no attention_factor or truncate."
        )
    betas = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    return Yarn(
        rope["factor"], rope["original_max_position_embeddings"], *betas, rope["mscale"], rope["mscale_all_dim"]
    )


def describe(config: Any) -> Architecture:
    return Architecture(
        **common_fields(config, yarn=True),
        attention=LatentAttention(**latent_fields(config), yarn=_yarn(config.rope_parameters)),
        experts=sigmoid_experts(config, config.first_k_dense_replace),
        refused_targets=FOLDED_TARGETS,
        vllm_overrides=SIGMOID_ROUTING,
    )
