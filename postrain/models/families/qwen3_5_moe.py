"""Qwen3.5 and 3.6 MoE: Gated DeltaNet in most layers and gated attention in the rest, inside a multimodal model."""

from dataclasses import replace
from typing import Any

from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.models.attention.delta_net import DeltaNetHybrid
from postrain.models.experts import Experts
from postrain.models.families.fields import common_fields, head_dim, require
from postrain.models.naming import Naming, Spelling

_WRAPPED = Spelling(prefixes={"model.": "model.language_model."})
_NAMING = Naming(
    stored=_WRAPPED,
    modules=_WRAPPED,
    wrapper="qwen3_5_moe",
    vision=("model.visual.",),
    vllm_expects_stacked_adapters=True,
)
_TEXT_NAMING = Naming(stored=Spelling(other_prefixes=_WRAPPED.prefixes))  # transformers keeps them when it saves
_LAYER_TYPES = ("linear_attention", "full_attention")


def describe(config: Any) -> Architecture:
    text = describe_text(config.text_config)
    overrides = text.vllm_overrides | {"tie_word_embeddings": config.tie_word_embeddings}
    return replace(text, naming=_NAMING, tied_embeddings=config.tie_word_embeddings, vllm_overrides=overrides)


def describe_text(config: Any) -> Architecture:
    """Describes the text model, which is also published by itself."""
    # transformers ignores these, and vLLM would obey them.
    require(config, attn_output_gate=True, norm_topk_prob=True, mlp_only_layers=[], output_gate_type="silu")
    require(config, linear_allow_neg_eigval=False, layer_scale=False, qkv_bias=False)
    if unknown := set(config.layer_types) - set(_LAYER_TYPES):
        raise PostrainError(
            f"config.json has {min(unknown)} in layer_types; postrain runs {' and '.join(_LAYER_TYPES)}."
        )
    # Text has the same position on all three of M-RoPE's axes, which makes it ordinary RoPE.
    rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith("mrope")}
    return Architecture(
        **common_fields(config, dense=False),
        attention=DeltaNetHybrid(
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim(config),
            qk_norm=True,
            output_gate=True,
            rotary_share=rope.get("partial_rotary_factor", 1.0),
            is_recurrent=tuple(kind == "linear_attention" for kind in config.layer_types),
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_width=config.linear_conv_kernel_dim,
        ),
        experts=Experts(
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
            width=config.moe_intermediate_size,
            layers=frozenset(range(config.num_hidden_layers)),
            shared_width=config.shared_expert_intermediate_size,
            shared_name="shared_expert",
            shared_gate=True,
        ),
        zero_centered_norms=True,
        naming=_TEXT_NAMING,
        vllm_overrides={
            "architectures": ["Qwen3_5MoeForCausalLM"],
            "rope_parameters": rope,
            "mamba_ssm_dtype": "float32",  # as the trainer keeps the state
        },
    )
