"""Kimi K2.5 to K2.7: a vision tower around a text model with DeepSeek-V3's architecture."""

from dataclasses import replace
from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.families import deepseek_v3
from postrain.models.families.fields import require
from postrain.models.naming import Naming, Spelling

_NAMING = Naming(
    stored=Spelling(
        prefixes={"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
        other_prefixes={"model.layers.": "language_model.layers."},  # in NVIDIA's K2.5
    ),
    modules=Spelling(prefixes={"model.": "model.language_model."}),
    wrapper="kimi_k25",
    vision=("vision_tower.", "mm_projector."),
    vllm_takes_adapters=False,
    vllm_needs_code=True,
)


def describe(config: Any) -> Architecture:
    require(config.text_config, model_type="deepseek_v3")
    text = deepseek_v3.describe(config.text_config)
    overrides = text.vllm_overrides | {"architectures": ["DeepseekV3ForCausalLM"]}
    return replace(text, naming=_NAMING, vllm_overrides=overrides)
