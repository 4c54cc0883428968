"""Tiny checkpoints that transformers' own classes saved, quantized with the mix of formats that each publisher uses.

Every matrix has a scale of its own, so that all siblings differ. Nothing here uses postrain's names or its writer.
"""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from postrain.models.tiny import TINY_GLM, write_tokenizer
from postrain.nvfp4.codec import quantize
from tests.support.reference import stored_tensors

_IDS = {"vocab_size": 261, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
_SMALL = _IDS | {"hidden_size": 64, "num_attention_heads": 4, "num_experts_per_tok": 2, "max_position_embeddings": 512}
_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 0.7}
_DEEPSEEK = _SMALL | {key: value for key, value in TINY_GLM.items() if key.endswith(("_rank", "e_head_dim"))}
_DEEPSEEK |= {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "v_head_dim": 16,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_scaling": _YARN,
}
_QWEN = _SMALL | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "num_experts": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_KIMI_VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_KIMI_IMAGES = {
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_EXPERTS = r"\.experts\.\d+\."

# For each: the class, its config, and the modules that are NVFP4 and FP8.
PUBLISHED = {
    "glm-5.3": ("GlmMoeDsaForCausalLM", TINY_GLM, _EXPERTS, r"mlp\.\w+_proj"),
    "qwen3.6": (
        "Qwen3_5MoeForConditionalGeneration",
        {"model_type": "qwen3_5_moe", "text_config": _QWEN, "vision_config": _QWEN_VISION},
        rf"{_EXPERTS}|shared_expert\.|lm_head",
        r"self_attn\.\w_proj|in_proj_qkv|in_proj_z|out_proj",
    ),
    "kimi-k2.6": (
        "Kimi_K25ForConditionalGeneration",
        {
            "model_type": "kimi_k25",
            "text_config": _DEEPSEEK | {"model_type": "deepseek_v3"},
            "vision_config": _KIMI_VISION,
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
        _EXPERTS,
        None,
    ),
    "minimax-m2.5": (
        "MiniMaxM2ForCausalLM",
        _SMALL
        | {"model_type": "minimax_m2", "num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32}
        | {"rotary_dim": 16, "intermediate_size": 32, "num_local_experts": 8}
        | {"scoring_func": "sigmoid", "use_routing_bias": True},
        _EXPERTS,
        None,
    ),
    "deepseek-v3.2": (
        "DeepseekV32ForCausalLM",
        _DEEPSEEK
        | {"model_type": "deepseek_v32", "n_group": 2, "index_topk": 16, "index_n_heads": 32, "index_head_dim": 32},
        r"mlp\..*_proj|o_proj",
        None,
    ),
}
# What no publisher has yet, in llm-compressor's form: the formats the other way round, and FP8 scales for each row.
PUBLISHED["qwen-compressed"] = (
    *PUBLISHED["qwen3.6"][:2],
    rf"{_EXPERTS}|_attn\.\w*proj(?!_[ab])",
    r"shared_expert\.|lm_head",
)
PUBLISHED["glm-compressed"] = (*PUBLISHED["glm-5.3"][:2], _EXPERTS, r"self_attn\.\w*proj|wq_b")
PUBLISHED["minimax-compressed"] = (*PUBLISHED["minimax-m2.5"][:2], _EXPERTS, r"self_attn\.\w_proj")


def _randomize(model):
    """Scales the weights so that every layer matters to the output, and so that siblings differ."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(7 + 0.05 * noise)
        elif name.endswith(("A_log", "dt_bias")):
            tensor.copy_((noise - 1.5).bfloat16())  # some heads remember for tens of tokens
        elif tensor.ndim == 1:
            tensor.copy_((tensor + 0.1 * noise).bfloat16())
        else:
            tensor.copy_((noise * 0.8 / tensor.shape[-1] ** 0.5).bfloat16())


def _unstack_experts(tensors):
    """A quantized Qwen3.5 has a module for each expert, unlike the 16-bit one."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        parent, _, stacked = name.rpartition(".")
        leaves = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for expert, matrix in enumerate(tensors.pop(name)):
            parts = zip(leaves, matrix.chunk(len(leaves)), strict=True)
            tensors |= {f"{parent}.{expert}.{leaf}.weight": part for leaf, part in parts}


def _nvfp4(matrix, compressed):
    packed = quantize(matrix)
    if compressed:
        names = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")
        return zip(
            names, (packed.codes, packed.block_scales, 1 / packed.global_scale[None], torch.ones(1)), strict=True
        )
    names = ("weight", "weight_scale", "weight_scale_2", "input_scale")
    return zip(names, (packed.codes, packed.block_scales, packed.global_scale, torch.tensor(0.002)), strict=True)


def _fp8(matrix, compressed):
    scale = (matrix.abs().amax(1, keepdim=True) / 440).bfloat16() if compressed else matrix.abs().max().float() / 448
    values = (matrix.float() / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(0.01)}.items()


def _declaration(modules, compressed):
    if not compressed:
        layers = {
            re.sub(r"(experts)\.\d+\..*", r"\1", m): {"quant_algo": algo} for algo in modules for m in modules[algo]
        }
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    weights = {
        "NVFP4": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
        "FP8": {"num_bits": 8, "type": "float", "strategy": "channel"},
    }
    groups = {algo: {"targets": modules[algo], "weights": weights[algo]} for algo in modules}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


def write_unquantized(folder, name):
    class_name, settings, _, _ = PUBLISHED[name]
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(json.dumps(settings)))
    model = getattr(transformers, class_name)(config)
    _randomize(model)
    model.save_pretrained(folder)
    tensors = stored_tensors(folder)
    # transformers does not quite undo its renamings of Kimi's tensors.
    for saved, released in (("model.blocks.", "model.layers."), ("model.mm_projector.", "mm_projector.")):
        tensors = {key.replace(saved, released): value for key, value in tensors.items()}
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    if name == "kimi-k2.6":  # stock vLLM reads this even for text
        (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": _KIMI_IMAGES}))
    saved = json.loads((folder / "config.json").read_text())
    saved["architectures"] = [class_name.replace("Kimi_K25", "KimiK25")]
    (folder / "config.json").write_text(json.dumps(saved))


def write_published(folder, name):
    write_unquantized(folder, name)
    _, _, nvfp4, fp8 = PUBLISHED[name]
    compressed = name.endswith("compressed")
    tensors = stored_tensors(folder)
    _unstack_experts(tensors)
    modules = {"NVFP4": [], "FP8": []}
    for key in [key for key in tensors if tensors[key].ndim == 2 and not re.search("vis|projector", key)]:
        module = key.removesuffix(".weight")
        for algo, pattern, convert in (("NVFP4", nvfp4, _nvfp4), ("FP8", fp8, _fp8)):
            if pattern and re.search(pattern, module):
                modules[algo].append(module)
                tensors |= {f"{module}.{leaf}": value for leaf, value in convert(tensors.pop(key), compressed)}
    if name == "qwen3.6":  # in a form that postrain could not read
        tensors["mtp.layers.0.mlp.experts.down_proj"] = torch.zeros(8, 4, 4).to(torch.float8_e4m3fn)
    save_file({key: value.clone() for key, value in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": _declaration(modules, compressed)}))
