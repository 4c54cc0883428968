"""Which format each weight will have, also for a model of which only the config has been downloaded."""

import re
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from postrain.models.weights import BaseWeights
from postrain.nvfp4.checkpoint import declared_quantization
from postrain.nvfp4.formats import NVFP4, PLAIN, FormatLookup


def expected_formats(folder: Path, base: BaseWeights | None, quantize: bool) -> FormatLookup:
    """Returns the formats that a run will load: by the headers in `base` if they are there, or else by the config.

    With `quantize`, the answer is for the quantized copy that the run makes.
    """
    if base is not None and base.quantized:
        return base.weight_format
    declared = None if base else declared_quantization(folder)
    if declared is None:
        return lambda name: NVFP4 if quantize and ".experts." in name else PLAIN
    patterns = declared.get("ignore") or declared.get("exclude_modules") or []

    def matches(pattern: str, module: str) -> bool:
        if pattern.startswith("re:"):
            return re.match(pattern.removeprefix("re:"), module) is not None
        return fnmatchcase(module, pattern) or module.startswith(f"{pattern}.")

    def is_ignored(name: str) -> bool:
        return any(matches(pattern, name.removesuffix(".weight")) for pattern in patterns)

    return cache(lambda name: PLAIN if is_ignored(name) else NVFP4)
