"""The supported model families, one in each file.

A family is a function `describe(config)` that turns transformers' config into an `Architecture`, and refuses every
setting that it does not describe. docs/architecture.md has the steps for adding one.
"""

from collections.abc import Callable
from typing import Any

from postrain.models.architecture import Architecture
from postrain.models.families import deepseek_v3, glm4_moe, glm_moe_dsa, granite_moe, qwen3_moe

# By the `model_type` in config.json.
FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "deepseek_v3": deepseek_v3.describe,
    "glm4_moe": glm4_moe.describe,
    "glm_moe_dsa": glm_moe_dsa.describe,
    "granitemoe": granite_moe.describe,
    "qwen3_moe": qwen3_moe.describe,
}
