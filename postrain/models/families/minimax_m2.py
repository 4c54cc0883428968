"""MiniMax M2 to M2.7: grouped-query attention whose queries and keys are normalized over all heads together."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.experts import Experts
from postrain.models.families.fields import common_fields, head_dim, require
from postrain.models.naming import Naming, Spelling

_STORED_PARTS = {
    ".gate_proj": ".w1",
    ".down_proj": ".w2",
    ".up_proj": ".w3",
    "moe.gate.e_score_correction_bias": "moe.e_score_correction_bias",
}
_NAMING = Naming(stored=Spelling(parts=_STORED_PARTS), modules=Spelling(parts={".block_sparse_moe.": ".mlp."}))
# transformers assumes these; vLLM reads them from the config.
_ROUTING = {"scoring_func": "sigmoid", "use_routing_bias": True}


def describe(config: Any) -> Architecture:
    layers = config.num_hidden_layers
    require(config, **_ROUTING, use_qk_norm=True, qk_norm_type="per_layer", attn_type_list=[1] * layers)
    require(config, shared_intermediate_size=0, sliding_window=False)
    rotary_share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return Architecture(
        **common_fields(config),
        attention=GroupedQueryAttention(
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim(config),
            qk_norm=True,
            norm_across_heads=True,
            rotary_share=rotary_share,
        ),
        experts=Experts(
            count=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            width=config.intermediate_size,
            layers=frozenset(range(layers)),
            block="block_sparse_moe",
            sigmoid=True,
        ),
        naming=_NAMING,
        vllm_overrides={**_ROUTING, "rotary_dim": int(head_dim(config) * rotary_share)},
    )
