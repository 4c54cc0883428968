"""DeepSeek-V3.2: DeepSeek-V3 with an indexer in every layer, which makes its attention sparse."""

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
    yarn_of,
)


def describe(config: Any) -> Architecture:
    # transformers ignores these, and vLLM would obey them.
    require(config, indexer_rope_interleave=False, index_topk_freq=1, index_topk_pattern="F" * config.num_hidden_layers)
    dense = leading_dense_layers(config)
    return Architecture(
        **common_fields(config, yarn=True),
        attention=SparseLatentAttention(
            **latent_fields(config),
            **indexer_fields(config),
            yarn=yarn_of(config.rope_parameters),
            has_indexer=(True,) * config.num_hidden_layers,
            index_rope_interleaved=False,
        ),
        experts=sigmoid_experts(config, dense),
        refused_targets=FOLDED_TARGETS | INDEXER_TARGETS,
        vllm_overrides={**SIGMOID_ROUTING, "first_k_dense_replace": dense},
    )
