"""NVIDIA's newer checkpoints without their values: the published sizes and formats, and sparse files of some layers."""

import json

from postrain.models import read_architecture
from postrain.models.expected_formats import expected_formats
from postrain.nvfp4.formats import FP8, NVFP4
from tests.support import glm_5_2


def _mixed(fp8, nvfp4):
    layers = {name: {"quant_algo": "FP8"} for name in fp8} | {name: {"quant_algo": "NVFP4"} for name in nvfp4}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


_MLP = ("gate_proj", "up_proj", "down_proj")
GLM_5_3 = glm_5_2.CONFIG | {
    "head_dim": 64,
    "moe_router_dtype": "float32",
    "quantization_config": _mixed(
        [f"model.layers.{layer}.mlp.{leaf}" for layer in range(3) for leaf in _MLP],
        [f"model.layers.{layer}.mlp.experts" for layer in range(3, 78)],
    ),
}

_QWEN_LAYER_TYPES = (["linear_attention"] * 3 + ["full_attention"]) * 10
_QWEN_FP8 = {
    "linear_attention": [f"linear_attn.{leaf}" for leaf in ("in_proj_qkv", "in_proj_z", "out_proj")],
    "full_attention": [f"self_attn.{leaf}_proj" for leaf in "qkvo"],
}
_QWEN_NVFP4 = ["mlp.experts", *(f"mlp.shared_expert.{leaf}" for leaf in _MLP)]
_QWEN_LAYER = "model.language_model.layers.{}.{}".format
QWEN3_6 = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": _QWEN_LAYER_TYPES,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "quantization_config": _mixed(
        [_QWEN_LAYER(layer, name) for layer, kind in enumerate(_QWEN_LAYER_TYPES) for name in _QWEN_FP8[kind]],
        ["lm_head", *(_QWEN_LAYER(layer, name) for layer in range(40) for name in _QWEN_NVFP4)],
    ),
}

KIMI_K2_6 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "auto_map": {"AutoConfig": "configuration_kimi_k25.KimiK25Config"},
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": {
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "model_type": "deepseek_v3",
        "vocab_size": 163840,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e4,
        "rope_scaling": {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 384,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
    },
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["language_model.lm_head", "language_model.model.layers.0.*", "*.shared_experts*", "*.self_attn*"],
    },
}
RECIPES = {"glm_5_3_nvfp4": GLM_5_3, "qwen3_6_35b_nvfp4": QWEN3_6, "kimi_k2_6_nvfp4": KIMI_K2_6}


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_first_layers(folder, config, layers):
    """The names are postrain's own, which the tiny checkpoints of `published.py` hold against transformers'."""
    architecture = read_architecture(write_config(folder, config), layers)
    formats = expected_formats(folder, architecture, None, quantize=False)
    tensors = {}
    for name, shape in architecture.tensors().items():
        stored = architecture.naming.stored.theirs(name)
        if formats(name) is NVFP4:
            tensors |= glm_5_2.packed_tensors({stored.removesuffix(".weight"): shape})
        elif formats(name) is FP8:
            tensors |= {stored: ("F8_E4M3", shape), f"{stored}_scale": ("F32", ())}
        else:
            tensors[stored] = "F32" if name.endswith("correction_bias") else "BF16", shape
    glm_5_2.write_sparse_files(folder, tensors)
    return folder
