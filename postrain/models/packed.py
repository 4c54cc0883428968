"""Which weights are NVFP4, also for a model of which only the config has been downloaded."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from postrain.models.weights import BaseWeights
from postrain.nvfp4.checkpoint import declared_quantization


def packed_weights(folder: Path, base: BaseWeights | None, quantize: bool) -> Callable[[str], bool]:
    """`base` gives the tensor headers, if they are there. With `quantize`, the answer is for the quantized copy."""
    if base is not None and base.quantized:
        return base.is_packed
    declared = None if base else declared_quantization(folder)
    if declared is None:
        return lambda name: quantize and ".experts." in name
    patterns = declared.get("ignore") or declared.get("exclude_modules") or []

    def matches(pattern: str, module: str) -> bool:
        if pattern.startswith("re:"):
            return re.match(pattern.removeprefix("re:"), module) is not None
        return fnmatchcase(module, pattern) or module.startswith(f"{pattern}.")

    return cache(lambda name: not any(matches(pattern, name.removesuffix(".weight")) for pattern in patterns))
