"""nvidia/GLM-5.2-NVFP4 without its values: the published sizes, and sparse files with every tensor's header."""

import json
import math
import struct

CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1 << 20,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "tie_word_embeddings": False,
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "indexer_types": ["full" if number < 3 or number % 4 == 2 else "shared" for number in range(78)],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 75,
    "layer_types": ["deepseek_sparse_attention"] * 78,
    "index_topk_pattern": None,
    "indexer_rope_interleave": True,
    "rope_interleave": True,
    "head_dim": 192,
    "rms_norm_eps": 1e-5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "quantization_config": {
        "quant_algo": "NVFP4",
        "kv_cache_scheme": {"num_bits": 8, "type": "float"},
        "ignore": ["lm_head", "*.self_attn*", "*.shared_experts*", *(f"model.layers.{i}.*" for i in (0, 1, 2, 78))],
    },
}
_BYTES = {"BF16": 2, "F32": 4, "U8": 1, "F8_E4M3": 1}


def _mlp(prefix, width):
    return {
        f"{prefix}.gate_proj": (width, 6144),
        f"{prefix}.up_proj": (width, 6144),
        f"{prefix}.down_proj": (6144, width),
    }


def packed_tensors(shapes):
    tensors = {}
    for name, (height, width) in shapes.items():
        tensors[f"{name}.weight"] = "U8", (height, width // 2)
        tensors[f"{name}.weight_scale"] = "F8_E4M3", (height, width // 16)
        tensors[f"{name}.weight_scale_2"] = tensors[f"{name}.input_scale"] = "F32", ()
    return tensors


def _layer(number):
    """Each tensor's type and shape."""
    weights = {"input_layernorm": (6144,), "post_attention_layernorm": (6144,)}
    attention = {"q_a_proj": (2048, 6144), "q_b_proj": (16384, 2048), "kv_a_proj_with_mqa": (576, 6144)}
    attention |= {
        "kv_b_proj": (28672, 512),
        "o_proj": (6144, 16384),
        "q_a_layernorm": (2048,),
        "kv_a_layernorm": (512,),
    }
    tensors = {}
    if number < 3 or number % 4 == 2:
        indexer = {"wq_b": (4096, 2048), "wk": (128, 6144), "k_norm": (128,), "weights_proj": (32, 6144)}
        attention |= {f"indexer.{name}": shape for name, shape in indexer.items()}
        tensors["self_attn.indexer.k_norm.bias"] = "BF16", (128,)
    weights |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    if number < 3:
        weights |= _mlp("mlp", 12288)
    else:
        weights |= _mlp("mlp.shared_experts", 2048) | {"mlp.gate": (256, 6144)}
        tensors["mlp.gate.e_score_correction_bias"] = "F32", (256,)
        experts = {name: shape for e in range(256) for name, shape in _mlp(f"mlp.experts.{e}", 2048).items()}
        if number == 78:  # multi-token prediction
            weights |= experts | {
                "eh_proj": (6144, 12288),
                "enorm": (6144,),
                "hnorm": (6144,),
                "shared_head.norm": (6144,),
            }
        else:
            tensors |= packed_tensors(experts)
    tensors |= {f"{name}.weight": ("BF16", shape) for name, shape in weights.items()}
    return {f"model.layers.{number}.{name}": entry for name, entry in tensors.items()}


def write_headers(folder):
    """Returns each tensor's type and shape."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("BF16", (154880, 6144)))
    tensors = tables | {"model.norm.weight": ("BF16", (6144,))}
    for number in range(79):
        tensors |= _layer(number)
    write_sparse_files(folder, tensors)
    return tensors


def write_sparse_files(folder, tensors):
    """Scalars are 1. All else is a hole in its file, which reads as zeros."""
    shards = [{}]
    size = 0
    for name, (dtype, shape) in tensors.items():
        if size > 2e9:  # small enough for any machine to map
            shards.append({})
            size = 0
        shards[-1][name] = dtype, shape
        size += math.prod(shape) * _BYTES[dtype]
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        _write_sparse_file(folder / f"{number}.safetensors", shard)
        weight_map |= dict.fromkeys(shard, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _write_sparse_file(path, tensors):
    scalars = {name: entry for name, entry in tensors.items() if not entry[1]}
    header = {}
    end = 0
    for name, (dtype, shape) in (scalars | tensors).items():
        start = end
        end = end + math.prod(shape) * _BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + struct.pack("<f", 1) * len(scalars))
        file.truncate(8 + len(text) + end)
