"""Qwen3-MoE."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.experts import Experts
from postrain.models.families.fields import common_fields, head_dim


def describe(config: Any) -> Architecture:
    heads = config.num_attention_heads
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    return Architecture(
        **common_fields(config),
        attention=GroupedQueryAttention(heads, config.num_key_value_heads, head_dim(config), qk_norm=True),
        experts=Experts(
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
            width=config.moe_intermediate_size,
            layers=frozenset(sparse) - set(config.mlp_only_layers or ()),
            renormalize=config.norm_topk_prob,
        ),
    )
