"""What several families' transformers configs spell alike."""

from typing import Any

from postrain.errors import PostrainError
from postrain.models.attention.latent import Yarn
from postrain.models.experts import Experts

FOLDED_TARGETS = {
    "kv_b_proj": "vLLM folds this weight into attention, where it cannot be relied on to apply an adapter"
}
INDEXER_TARGETS = dict.fromkeys(
    ("wq_b", "wk", "weights_proj"),
    "the indexer only picks keys, so it gets no gradient, and vLLM ignores part of an adapter on it",
)
# transformers assumes these; vLLM reads them from the config, and has other defaults.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def require(config: Any, **expected: Any) -> None:
    """Refuses a config that switches on something the trainer does not compute."""
    for key, value in expected.items():
        actual = getattr(config, key, None)
        if actual is not None and actual != value:
            raise PostrainError(f"config.json has {key}={actual}; postrain runs {config.model_type} with {value} only.")


def common_fields(config: Any, *, bias: bool = False, yarn: bool = False, dense: bool = True) -> dict[str, Any]:
    """Returns the fields of `Architecture` that every family's config spells alike.

    Biases in attention and YaRN are refused, unless the family says that it describes them.
    Without `dense`, the family has no dense MLP, and the experts' width stands in for that one's.
    """
    require(config, hidden_act="silu", mlp_bias=False, use_sliding_window=False)
    if not bias:
        require(config, attention_bias=False)
    rope = config.rope_parameters
    if rope.get("rope_type", "default") not in ("default", "yarn" if yarn else None):
        raise PostrainError(
            f"config.json scales RoPE with {rope['rope_type']}, which postrain cannot for {config.model_type}."
        )
    return {
        "model_type": config.model_type,
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "vocab": config.vocab_size,
        "max_positions": config.max_position_embeddings,
        "dense_width": config.intermediate_size if dense else config.moe_intermediate_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": rope["rope_theta"],
        "tied_embeddings": config.tie_word_embeddings,
    }


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def sigmoid_experts(config: Any, dense_layers: int) -> Experts:
    """Describes experts with DeepSeek-V3's routing, which the GLM models have too."""
    require(config, **SIGMOID_ROUTING, norm_topk_prob=True)
    return Experts(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        layers=frozenset(range(dense_layers, config.num_hidden_layers)),
        shared_width=config.moe_intermediate_size * config.n_shared_experts,
        sigmoid=True,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def yarn_of(rope: dict[str, Any]) -> Yarn | None:
    """Returns the YaRN settings in a config's `rope_parameters`, if it has any."""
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


def leading_dense_layers(config: Any) -> int:
    """Counts the layers without experts in `mlp_layer_types`, which must all come first."""
    dense: int = config.mlp_layer_types.count("dense")
    require(config, mlp_layer_types=["dense"] * dense + ["sparse"] * (config.num_hidden_layers - dense))
    return dense


def indexer_fields(config: Any) -> dict[str, Any]:
    """Returns the sizes that `SparseLatentAttention` adds to latent attention."""
    return {"index_heads": config.index_n_heads, "index_dim": config.index_head_dim, "index_topk": config.index_topk}


def latent_fields(config: Any) -> dict[str, Any]:
    """Returns the fields of `LatentAttention`, except for `yarn`."""
    require(config, rope_interleave=True)
    if config.q_lora_rank is None:
        raise PostrainError(
            "config.json has q_lora_rank=null; postrain runs latent attention with that projection only."
        )
    return {
        "heads": config.num_attention_heads,
        "q_rank": config.q_lora_rank,
        "kv_rank": config.kv_lora_rank,
        "nope_dim": config.qk_nope_head_dim,
        "rope_dim": config.qk_rope_head_dim,
        "v_dim": config.v_head_dim,
        "latent_norm_eps": 1e-6,  # as in transformers, whatever rms_norm_eps says
    }
