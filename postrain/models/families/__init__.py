"""The supported model families, one in each file.

A family is a function `describe(config)` that turns transformers' config into an `Architecture`, and refuses every
setting that it does not describe. docs/architecture.md has the steps for adding one.
"""

from collections.abc import Callable
from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.families import (
    deepseek_v3,
    deepseek_v32,
    glm4_moe,
    glm_moe_dsa,
    granite_moe,
    kimi_k25,
    minimax_m2,
    qwen3_5_moe,
    qwen3_moe,
)

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "deepseek_v3": deepseek_v3.describe,
    "deepseek_v32": deepseek_v32.describe,
    "glm4_moe": glm4_moe.describe,
    "glm_moe_dsa": glm_moe_dsa.describe,
    "granitemoe": granite_moe.describe,
    "kimi_k25": kimi_k25.describe,
    "minimax_m2": minimax_m2.describe,
    "qwen3_5_moe": qwen3_5_moe.describe,
    "qwen3_5_moe_text": qwen3_5_moe.describe_text,
    "qwen3_moe": qwen3_moe.describe,
}
