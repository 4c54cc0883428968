"""GLM-5.x: latent attention made sparse by an indexer, whose choice neighbouring layers share."""

from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.attention.sparse_latent import SparseLatentAttention
from postrain.models.families.fields import (
    FOLDED_TARGETS,
    INDEXER_TARGETS,
    SIGMOID_ROUTING,
    common_fields,
    indexer_fields,
    latent_fields,
    leading_dense_layers,
    require,
    sigmoid_experts,
)


def describe(config: Any) -> Architecture:
    require(config, indexer_rope_interleave=True)
    dense = leading_dense_layers(config)
    has_indexer = tuple(kind == "full" for kind in config.indexer_types)
    return Architecture(
        **common_fields(config),
        attention=SparseLatentAttention(**latent_fields(config), **indexer_fields(config), has_indexer=has_indexer),
        experts=sigmoid_experts(config, dense),
        refused_targets=FOLDED_TARGETS | INDEXER_TARGETS,
        vllm_overrides={
            **SIGMOID_ROUTING,
            "indexer_rope_interleave": True,
            "first_k_dense_replace": dense,
            "index_topk_pattern": "".join("F" if own else "S" for own in has_indexer),
        },
    )
