"""The recipes' models at their published sizes, as sparse files: every weight is zero, and every global scale one."""

import json
import shutil

import numpy as np

from postrain.models import folders
from tests.support import full_size, glm_5_2

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "quantization_config": {"quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp.gate"]},
}


def _qwen_tensors(layers):
    """All of its linears are NVFP4."""
    plain = {"model.embed_tokens": (151936, 2048), "lm_head": (151936, 2048), "model.norm": (2048,)}
    packed = {}
    for number in range(layers):
        layer = f"model.layers.{number}"
        plain |= {f"{layer}.{norm}_layernorm": (2048,) for norm in ("input", "post_attention")}
        plain |= {f"{layer}.self_attn.{norm}_norm": (128,) for norm in "qk"}
        plain[f"{layer}.mlp.gate"] = 128, 2048
        attention = {"q": (4096, 2048), "k": (512, 2048), "v": (512, 2048), "o": (2048, 4096)}
        packed |= {f"{layer}.self_attn.{leaf}_proj": shape for leaf, shape in attention.items()}
        expert = {"gate": (768, 2048), "up": (768, 2048), "down": (2048, 768)}
        packed |= {f"{layer}.mlp.experts.{e}.{leaf}_proj": shape for e in range(128) for leaf, shape in expert.items()}
    return {f"{name}.weight": ("BF16", shape) for name, shape in plain.items()} | glm_5_2.packed_tensors(packed)


def _add_tokenizer(folder):
    for path in folders.locate(folders.TINY).glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def write_glm(folder):
    glm_5_2.write_headers(folder)
    return _add_tokenizer(folder)


def write_for_recipe(folder, recipe, layers):
    return _add_tokenizer(full_size.write_first_layers(folder, full_size.RECIPES[recipe], layers))


def prefer_first_experts(folder):
    """Routers of zeros give every expert the same score. This breaks such ties for the experts of the one real rank."""
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
            for entry in (header[name] for name in header if name.endswith("correction_bias")):
                file.seek(data + entry["data_offsets"][0])
                file.write(np.linspace(1e-4, 0, entry["shape"][0], dtype=np.float32))


def write_qwen(folder):
    (folder / "config.json").write_text(json.dumps(QWEN3_30B))
    glm_5_2.write_sparse_files(folder, _qwen_tensors(QWEN3_30B["num_hidden_layers"]))
    return _add_tokenizer(folder)
