"""Tiny checkpoints of each family, in the forms that are published."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.models import read_architecture
from postrain.models.quantize import quantize_model
from postrain.models.tiny import TINY_GLM, write_random_model
from postrain.samples import Completion, Sample
from tests.support.published import write_published, write_unquantized
from tests.support.reference import stored_tensors

_SMALL = {
    "dtype": "bfloat16",
    "vocab_size": 261,
    "eos_token_id": 256,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
}
CONFIGS = {
    "glm": TINY_GLM,
    "qwen": _SMALL
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "granite": _SMALL
    | {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "intermediate_size": 32,
        "num_local_experts": 8,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.125,
        "logits_scaling": 3.0,
        "tie_word_embeddings": True,
    },
}
_SIGMOID = {
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 0.7}
CONFIGS["deepseek"] = (
    _SMALL | _SIGMOID | {key: value for key, value in TINY_GLM.items() if key.endswith(("_rank", "e_head_dim"))}
)
CONFIGS["deepseek"] |= {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "rope_scaling": _YARN}
CONFIGS["deepseek"] |= {"num_key_value_heads": 4, "v_head_dim": 16}
CONFIGS["glm4"] = _SMALL | _SIGMOID | {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
CONFIGS["glm4"] |= {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}
# Sizes that a GPU's 4-bit kernels accept.
CONFIGS["wide"] = CONFIGS["qwen"] | {
    "hidden_size": 256,
    "head_dim": 64,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
}
# In these two every token takes every expert, so that rounding to bfloat16 changes no route.
CONFIGS["unrouted"] = CONFIGS["qwen"] | {"num_experts": 4, "num_experts_per_tok": 4}
# Megatron's sparse-attention kernels accept its sizes.
CONFIGS["unrouted_glm"] = TINY_GLM | {
    "num_hidden_layers": 3,
    "n_routed_experts": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 64,
}
ALL_TARGETS = {
    "glm": ["attention", "experts", "shared_experts", "gate_proj", "up_proj", "down_proj"],
    "qwen": ["attention", "experts", "gate_proj", "up_proj", "down_proj"],
    "granite": ["attention", "experts"],
}
ALL_TARGETS |= dict.fromkeys(("deepseek", "glm4"), ALL_TARGETS["glm"])
ALL_TARGETS |= dict.fromkeys(("glm-5.3", "glm-compressed", "kimi-k2.6", "deepseek-v3.2"), ALL_TARGETS["glm"])
ALL_TARGETS |= dict.fromkeys(("qwen3.6", "qwen-compressed"), ALL_TARGETS["glm"][:3])
ALL_TARGETS |= dict.fromkeys(("minimax-m2.5", "minimax-compressed"), ALL_TARGETS["granite"])


def rewrite(source, destination, change_tensors=None, change_config=None):
    """A copy of a checkpoint in one file, with changes."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = stored_tensors(source)
    config = json.loads((source / "config.json").read_text())
    if change_tensors:
        change_tensors(tensors)
    if change_config:
        change_config(config)
    save_file({name: value.clone() for name, value in tensors.items()}, destination / "model.safetensors")
    (destination / "config.json").write_text(json.dumps(config))
    return destination


def add_own_code(folder):
    """As a model does that needs trust_remote_code. Returns the file that its code would make."""
    (folder / "theirs.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.A", "AutoModelForCausalLM": "theirs.B", "AutoTokenizer": ["theirs.C", None]}
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    return folder / "ran"


def _as_nvidia(source, destination):
    """Declares 4-bit activations and an FP8 KV cache, in hf_quant_config.json only, with an incomplete ignore list."""

    def add_calibration(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale_2")]:
            tensors[name.replace("weight_scale_2", "input_scale")] = torch.tensor(0.002)
            if ".k_proj." in name:
                tensors[name.replace("weight_scale_2", "k_scale")] = torch.tensor(0.03)

    rewrite(source, destination, add_calibration, lambda config: config.pop("quantization_config"))
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    declaration = {"producer": {"name": "modelopt", "version": "0.33.0"}, "quantization": settings}
    (destination / "hf_quant_config.json").write_text(json.dumps(declaration))


def _as_compressed_tensors(source, destination):
    def convert(tensors):
        for module in [name.removesuffix(".weight_scale_2") for name in tensors if name.endswith("_scale_2")]:
            tensors[f"{module}.weight_packed"] = tensors.pop(f"{module}.weight")
            tensors[f"{module}.weight_global_scale"] = 1 / tensors.pop(f"{module}.weight_scale_2")[None]
            tensors[f"{module}.input_global_scale"] = torch.tensor([500.0])

    four_bits = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group", "symmetric": True}
    declaration = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": four_bits, "input_activations": four_bits}},
        "ignore": ["lm_head", "re:.*gate$"],
    }
    rewrite(source, destination, convert, lambda config: config.update(quantization_config=declaration))


def stack_experts_as_granite(tensors):
    for block in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        count = sum(bool(re.match(rf"{block}\.experts\.\d+\.up_proj", name)) for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{e}.{leaf}_proj.weight") for e in range(count)])
            for leaf in ("gate", "up", "down")
        )
        tensors |= {f"{block}.input_linear.weight": torch.cat([gate, up], 1), f"{block}.output_linear.weight": down}


class Models:
    """Makes each checkpoint on first use.

    Forms: `bf16`; `experts` and `all`, from postrain's quantizer; `nvidia` and `compressed`, which are `all` as
    those publishers store it. The models of `published.py` have the forms `published` and `unquantized`.
    """

    def __init__(self, root):
        self.root = root

    def __call__(self, family, form):
        folder = self.root / f"{family}-{form}"
        if folder.exists():
            return folder
        if form in ("published", "unquantized"):
            {"published": write_published, "unquantized": write_unquantized}[form](folder, family)
        elif form == "bf16":
            write_random_model(folder, CONFIGS[family])
        elif form in ("experts", "all"):
            quantize_model(self(family, "bf16"), folder, form)
        else:
            {"nvidia": _as_nvidia, "compressed": _as_compressed_tensors}[form](self(family, "all"), folder)
        return folder


def make_config(family="glm", **overrides):
    """Overrides are dotted keys with `__` for the dot."""
    config = Config()
    defaults = {
        "model__path": "tiny",
        "model__dtype": "float32",
        "lora__rank": 4,
        "lora__alpha": 6.0,
        "lora__targets": ALL_TARGETS[family],
        "rollout__temperature": 0.7,
        "rollout__max_prompt_tokens": 80,
        "rollout__max_tokens": 12,
        "trainer__micro_batch_tokens": 96,
        "trainer__logit_chunk_tokens": 7,
        "optim__lr": 1e-2,
        "algo__importance__mode": "truncate",
    }
    for key, value in (defaults | overrides).items():
        *path, leaf = key.split("__")
        section = config
        for name in path:
            section = getattr(section, name)
        assert hasattr(section, leaf), key
        setattr(section, leaf, value)
    return config


def spec_for(folder, config):
    return AdapterSpec(read_architecture(folder), config.lora)


def random_adapter(spec, seed=0, only=None):
    """Non-zero everywhere, or only on the target `only`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(factor.shape, generator=generator) * (0.1 if only in (None, factor.projection.target) else 0)
        for name, factor in spec.factors.items()
    }


def random_samples(
    lengths=((30, 9), (None, 1), (None, 12), (5, 1), (40, 4), (1, 6), (None, 3), (26, 8)), seed=0, opening=(7, 8, 9)
):
    """Prompt and completion lengths; None repeats the prompt. All prompts start alike, as far as they reach."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count):
        return torch.randint(261, (count,), generator=generator).tolist()

    samples = []
    for i, (prompt, length) in enumerate(lengths):
        prompt_ids = [*opening, *ids(prompt)[len(opening) :]][:prompt] if prompt else samples[-1].prompt_ids
        samples.append(
            Sample(prompt_ids, Completion(ids(length), [-6.0] * length, "length", 0), (-1) ** i * (0.5 + i / 4))
        )
    return samples
