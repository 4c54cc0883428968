"""GLM-4.5 to 4.7: grouped-query attention with biases, and RoPE on a part of each head."""

from typing import Any

from postrain.models.architecture import Architecture, GroupedQueryAttention
from postrain.models.fields import common_fields, sigmoid_experts


def describe(config: Any) -> Architecture:
    heads = config.num_attention_heads
    return Architecture(
        **common_fields(config, bias=True),
        attention=GroupedQueryAttention(
            heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
            qk_norm=config.use_qk_norm,
            qkv_bias=config.attention_bias,
            rotary_share=config.rope_parameters["partial_rotary_factor"],
        ),
        experts=sigmoid_experts(config, config.first_k_dense_replace),
    )
