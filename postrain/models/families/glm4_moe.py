"""GLM-4.5 to 4.7: grouped-query attention with biases, and RoPE on a part of each head."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.families.fields import common_fields, head_dim, sigmoid_experts


def describe(config: Any) -> Architecture:
    return Architecture(
        **common_fields(config, bias=True),
        attention=GroupedQueryAttention(
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim(config),
            qk_norm=config.use_qk_norm,
            qkv_bias=config.attention_bias,
            rotary_share=config.rope_parameters["partial_rotary_factor"],
        ),
        experts=sigmoid_experts(config, config.first_k_dense_replace),
    )
