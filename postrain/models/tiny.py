"""Small random models, and a byte-level tokenizer, for runs that need no download."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from postrain.models import read_architecture
from postrain.support.files import write_json

SPECIAL_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>", "<|assistant|>", "<|system|>")
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

TINY_GLM: dict[str, Any] = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": 256 + len(SPECIAL_TOKENS),
    "bos_token_id": None,
    "eos_token_id": [256, 257, 258],
    "pad_token_id": 256,
    "tie_word_embeddings": False,
    "max_position_embeddings": 16384,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "rms_norm_eps": 1e-5,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "index_topk": 16,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "indexer_rope_interleave": True,
}

# A GPU's kernels take its sizes on up to eight ranks. Its vocabulary is a real model's size, for those that sample.
TINY_QWEN: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 102400,
    "bos_token_id": None,
    "eos_token_id": 256,
    "tie_word_embeddings": False,
    "max_position_embeddings": 16384,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    """Writes a bf16 model of any supported family, scaled so that every layer matters to the output."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in read_architecture(folder).tensors().items():
        noise = torch.randn(shape, generator=generator)
        if name.endswith("e_score_correction_bias"):
            tensors[name] = 7 + 0.05 * noise  # like GLM-5.2's: bfloat16 would lose the differences
        elif len(shape) == 1:
            tensors[name] = (0.1 * noise + (0 if name.endswith(".bias") else 1)).bfloat16()
        else:
            tensors[name] = (noise * 0.8 / shape[1] ** 0.5).bfloat16()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_tokenizer(folder)


def write_tokenizer(folder: Path) -> None:
    """Writes a tokenizer with a token for each byte, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    end = SPECIAL_TOKENS[0]
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "TokenizersBackend", "eos_token": end, "pad_token": end, "chat_template": _CHAT_TEMPLATE},
    )
