"""Translates an architecture and a layout into Megatron's `TransformerConfig`."""

from typing import Any

import torch
import torch.nn.functional as F

from postrain.config import TrainerConfig
from postrain.models.architecture import Architecture
from postrain.models.layout import pipeline_stages
from postrain.trainer.attention_specs import attention_spec


def transformer_config(architecture: Architecture, config: TrainerConfig, dtype: torch.dtype, gpu: bool) -> Any:
    settings = {
        "num_layers": architecture.layers,
        "hidden_size": architecture.hidden,
        "num_attention_heads": architecture.attention.heads,
        "ffn_hidden_size": architecture.dense_width,
        "normalization": "RMSNorm",
        "layernorm_epsilon": architecture.norm_eps,
        "layernorm_zero_centered_gamma": architecture.zero_centered_norms,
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
    return attention_spec(architecture.attention).transformer_config(settings, architecture.rope_theta)


def _routing(architecture: Architecture) -> dict[str, Any]:
    experts = architecture.experts
    grouped = experts.groups > 1
    return {
        "num_moe_experts": experts.count,
        "moe_layer_freq": [int(layer in experts.layers) for layer in range(architecture.layers)],
        "moe_ffn_hidden_size": experts.width,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_shared_expert_gate": experts.shared_gate,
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
