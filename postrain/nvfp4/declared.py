"""What a checkpoint's config says about its quantization, in ModelOpt's or compressed-tensors' words."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, some_of
from postrain.nvfp4.formats import FP8, NVFP4, PLAIN, WeightFormat
from postrain.support.files import read_json

# By ModelOpt's `quant_algo`, or by compressed-tensors' `format` and, for FP8, its `strategy`.
_FORMATS: dict[str, WeightFormat[Any]] = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "nvfp4-pack-quantized": NVFP4,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8 by tensor": FP8,
    "FP8 by channel": FP8,
}
_EVERY_LINEAR = "Linear"
_REQUANTIZE = "Use an NVFP4 checkpoint, or make one from the bf16 model with `python -m postrain quantize`."


def _matches(patterns: Iterable[str], names: Sequence[str]) -> bool:
    def matches(pattern: str, module: str) -> bool:
        if pattern.startswith("re:"):
            return re.match(pattern.removeprefix("re:"), module) is not None
        return module.startswith(f"{pattern}.") or fnmatchcase(module, pattern)

    return any(matches(pattern, name) for pattern in patterns for name in names)


@dataclass(frozen=True)
class Declared:
    """The modules that a config calls quantized, as patterns for each scheme, and the patterns that it exempts."""

    targets: dict[str, list[str]]
    ignored: Sequence[str]

    def format_of(self, names: Sequence[str], named_only: bool = False) -> WeightFormat[Any]:
        """Returns the format of the module with any of these names. With `named_only`, "Linear" does not count."""
        if _matches(self.ignored, names):
            return PLAIN
        named = [scheme for scheme, patterns in self.targets.items() if _matches(patterns, names)]
        general = [scheme for scheme, patterns in self.targets.items() if _EVERY_LINEAR in patterns and not named_only]
        return next((_FORMATS[scheme] for scheme in (*named, *general)), PLAIN)


def _group_scheme(group: dict[str, Any]) -> str:
    """Names the scheme of one of compressed-tensors' `config_groups`."""
    weights = group.get("weights") or {}
    match weights.get("type"), weights.get("num_bits"), weights.get("group_size"):
        case "float", 4, 16:
            return "NVFP4"
        case "float", 8, _:
            return f"FP8 by {weights.get('strategy') or 'tensor'}"
    return f"{weights.get('num_bits')}-bit {weights.get('type')} by {weights.get('strategy')}"


def _mixed_targets(settings: dict[str, Any]) -> dict[str, list[str]]:
    targets: dict[str, list[str]] = {}
    if "quantized_layers" in settings:
        for module, layer in settings["quantized_layers"].items():
            targets.setdefault(layer["quant_algo"].upper(), []).append(module)
    else:
        for group in settings["config_groups"].values():
            targets.setdefault(_group_scheme(group), []).extend(group["targets"])
    return targets


def declared_quantization(folder: Path) -> Declared | None:
    """Returns the checkpoint's quantization settings, if it has any. It refuses all but NVFP4, alone or with FP8."""
    config = read_json(folder / "config.json")
    settings = config.get("quantization_config", (config.get("text_config") or {}).get("quantization_config"))
    if settings is None and (folder / "hf_quant_config.json").exists():
        settings = read_json(folder / "hf_quant_config.json")
    if settings is None:
        return None
    if not isinstance(settings, dict) or not isinstance(settings := settings.get("quantization", settings), dict):
        raise PostrainError(f"{folder}: the quantization settings must be a JSON object.")
    scheme = str(settings.get("quant_algo") or settings.get("format") or settings.get("quant_method"))
    if settings.get("transform_config"):
        scheme = f"{scheme} with rotations (transform_config)"
    ignored = settings.get("ignore") or settings.get("exclude_modules") or []
    if _FORMATS.get(scheme) is NVFP4:
        return Declared({scheme: [_EVERY_LINEAR]}, ignored)
    if scheme not in ("MIXED_PRECISION", "mixed-precision"):
        raise PostrainError(f"{folder} is quantized as {scheme}, which postrain cannot read. {_REQUANTIZE}")
    try:
        targets = _mixed_targets(settings)
    except (AttributeError, KeyError, TypeError):
        raise PostrainError(
            f"{folder} is quantized as {scheme}, but does not say which module is in which format."
        ) from None
    for name in sorted(targets.keys() - _FORMATS.keys()):
        raise PostrainError(
            f"{folder} has {some_of(targets[name])} quantized as {name}, which postrain cannot read. {_REQUANTIZE}"
        )
    return Declared(targets, ignored)
