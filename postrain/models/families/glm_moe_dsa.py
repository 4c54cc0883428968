"""GLM-5.x: latent attention made sparse by an indexer, whose choice neighbouring layers share."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.sparse_latent import SparseLatentAttention
from postrain.models.families.fields import (
    FOLDED_TARGETS,
    SIGMOID_ROUTING,
    common_fields,
    latent_fields,
    require,
    sigmoid_experts,
)

_INDEXER = "the indexer only picks keys, so it gets no gradient, and vLLM ignores part of an adapter on it"


def describe(config: Any) -> Architecture:
    require(config, indexer_rope_interleave=True)
    layers = config.num_hidden_layers
    dense = config.mlp_layer_types.count("dense")
    require(config, mlp_layer_types=["dense"] * dense + ["sparse"] * (layers - dense))
    has_indexer = tuple(kind == "full" for kind in config.indexer_types)
    return Architecture(
        **common_fields(config),
        attention=SparseLatentAttention(
            **latent_fields(config),
            index_heads=config.index_n_heads,
            index_dim=config.index_head_dim,
            index_topk=config.index_topk,
            has_indexer=has_indexer,
        ),
        experts=sigmoid_experts(config, dense),
        refused_targets=FOLDED_TARGETS | dict.fromkeys(("wq_b", "wk", "weights_proj"), _INDEXER),
        vllm_overrides={
            **SIGMOID_ROUTING,
            "indexer_rope_interleave": True,
            "first_k_dense_replace": dense,
            "index_topk_pattern": "".join("F" if own else "S" for own in has_indexer),
        },
    )
