"""DeepSeek-V3 and R1: latent attention over all keys, with YaRN."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.latent import LatentAttention
from postrain.models.families.fields import (
    FOLDED_TARGETS,
    SIGMOID_ROUTING,
    common_fields,
    latent_fields,
    sigmoid_experts,
    yarn_of,
)


def describe(config: Any) -> Architecture:
    return Architecture(
        **common_fields(config, yarn=True),
        attention=LatentAttention(**latent_fields(config), yarn=yarn_of(config.rope_parameters)),
        experts=sigmoid_experts(config, config.first_k_dense_replace),
        refused_targets=FOLDED_TARGETS,
        vllm_overrides=SIGMOID_ROUTING,
    )
