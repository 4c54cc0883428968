"""Granite-MoE."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.experts import Experts
from postrain.models.families.fields import common_fields


def describe(config: Any) -> Architecture:
    heads = config.num_attention_heads
    return Architecture(
        **common_fields(config),
        attention=GroupedQueryAttention(
            heads, config.num_key_value_heads, config.hidden_size // heads, softmax_scale=config.attention_multiplier
        ),
        experts=Experts(
            count=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            width=config.intermediate_size,
            layers=frozenset(range(config.num_hidden_layers)),
            block="block_sparse_moe",
            router="router.layer",
        ),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        stored_suffixes={
            ".input_linear.weight": ".experts.gate_up_proj",
            ".output_linear.weight": ".experts.down_proj",
            ".router.weight": ".router.layer.weight",
        },
    )
