"""Translates an architecture and a layout into Megatron's `TransformerConfig`."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.experimental_attention_variant.dsa import is_dsa_skip_topk_layer
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from postrain.config import TrainerConfig
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture, GroupedQueryAttention, LatentAttention, SparseLatentAttention
from postrain.models.layout import pipeline_stages


def transformer_config(architecture: Architecture, config: TrainerConfig, dtype: torch.dtype, gpu: bool) -> Any:
    settings = {
        "num_layers": architecture.layers,
        "hidden_size": architecture.hidden,
        "num_attention_heads": architecture.attention.heads,
        "ffn_hidden_size": architecture.dense_width,
        "normalization": "RMSNorm",
        "layernorm_epsilon": architecture.norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp32_residual_connection": not gpu,  # as in the CPU's sampler
        "use_cpu_initialization": not gpu,
        "perform_initialization": False,
        "transformer_impl": "local",
        "calculate_per_token_loss": True,  # the schedule then leaves the loss's scale alone
        **_routing(architecture),
        **_parallelism(architecture, config, dtype),
    }
    if config.recompute:
        settings |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    attention = architecture.attention
    if isinstance(attention, GroupedQueryAttention):
        return TransformerConfig(
            **settings,
            num_query_groups=attention.kv_heads,
            kv_channels=attention.head_dim,
            qk_layernorm=attention.qk_norm,
            softmax_scale=attention.softmax_scale,
        )
    return MLATransformerConfig(**settings, **_latent_attention(attention), rotary_base=architecture.rope_theta)


def _routing(architecture: Architecture) -> dict[str, Any]:
    experts = architecture.experts
    grouped = experts.groups > 1
    return {
        "num_moe_experts": experts.count,
        "moe_layer_freq": [int(layer in experts.layers) for layer in range(architecture.layers)],
        "moe_ffn_hidden_size": experts.width,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_topk": experts.top_k,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_router_score_function": "sigmoid" if experts.sigmoid else "softmax",
        "moe_router_pre_softmax": not experts.renormalize,
        "moe_router_enable_expert_bias": experts.sigmoid,
        "moe_router_bias_update_rate": 0.0,
        "moe_router_topk_scaling_factor": experts.scale,
        "moe_router_num_groups": experts.groups if grouped else None,
        "moe_router_group_topk": experts.top_groups if grouped else None,
    }


def _parallelism(architecture: Architecture, config: TrainerConfig, dtype: torch.dtype) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": config.tp,
        "sequence_parallel": config.tp > 1,
        "expert_model_parallel_size": config.ep,
        "expert_tensor_parallel_size": 1,
        "pipeline_model_parallel_size": config.pp,
        "pipeline_dtype": dtype,
        "variable_seq_lengths": True,
    }
    if config.pp > 1:
        stages = [["decoder"] * len(layers) for layers in pipeline_stages(architecture, config.pp)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings["pipeline_model_parallel_layout"] = stages
    return settings


def _latent_attention(attention: LatentAttention) -> dict[str, Any]:
    settings = {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": attention.q_rank,
        "kv_lora_rank": attention.kv_rank,
        "qk_head_dim": attention.nope_dim,
        "qk_pos_emb_head_dim": attention.rope_dim,
        "v_head_dim": attention.v_dim,
        "rope_type": "rope",
        "rotary_scaling_factor": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    if yarn := attention.yarn:
        settings |= {
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_positions,
            **{name: getattr(yarn, name) for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
        }
    return settings | _indexer(attention) if isinstance(attention, SparseLatentAttention) else settings


def _indexer(attention: SparseLatentAttention) -> dict[str, Any]:
    period, offset = _index_sharing(attention.has_indexer)
    return {
        "experimental_attention_variant": "dsa",
        "dsa_kernel_backend": "none",
        "dsa_indexer_n_heads": attention.index_heads,
        "dsa_indexer_head_dim": attention.index_dim,
        "dsa_indexer_topk": attention.index_topk,
        "dsa_indexer_topk_freq": period,
        "dsa_indexer_skip_topk_offset": offset,
        "dsa_indexer_rope_interleaved": True,
        "dsa_indexer_rotate_activation": False,
        "dsa_indexer_k_norm_epsilon": 1e-6,
        "dsa_indexer_loss_coeff": 0.0,
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
    }


def _index_sharing(has_indexer: tuple[bool, ...]) -> tuple[int, int]:
    """Megatron describes the layers with an indexer by a period and an offset; the config lists them."""
    numbers = range(1, len(has_indexer) + 1)
    for period in numbers:
        for offset in numbers:
            if has_indexer == tuple(not is_dsa_skip_topk_layer(number, offset, period) for number in numbers):
                return period, offset
    raise PostrainError("config.json: indexer_types must be some full layers and then a repeating pattern.")
