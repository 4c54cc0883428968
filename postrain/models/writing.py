"""Writes a model's folder from a stream of weights."""

import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.models.weights import BaseWeights
from postrain.nvfp4 import modelopt
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import WeightFormat, format_of
from postrain.support.files import read_json, write_json
from postrain.support.tensor_files import Streamed

# What a model needs beside its weights and config: tokenizer, chat template, generation settings and licence.
COMPANION_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*")
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def require_empty(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise PostrainError(f"{destination} already exists. Name a new or empty folder.")


def write_model(base: BaseWeights, folder: Path, weights: Iterable[tuple[str, Weight | Streamed]]) -> None:
    """Writes `weights` to the new `folder` with `base`'s names, config, companion files and vision tower.

    The config is changed to say which weights are quantized, and that there are no multi-token prediction layers.
    """
    folder.mkdir()
    patterns = [*COMPANION_FILES, *(["*.py"] if base.architecture.naming.vllm_needs_code else [])]
    for path in (path for pattern in patterns for path in base.folder.glob(pattern)):
        if path.name != "hf_quant_config.json":
            shutil.copyfile(path, folder / path.name)
    formats: dict[str, WeightFormat[Any]] = {}

    def record_format(name: str, weight: Weight | Streamed) -> tuple[str, Weight | Streamed]:
        if not isinstance(weight, Streamed) and len(weight.shape) == 2:
            formats[name] = format_of(weight)
        return name, weight

    stored_name = base.architecture.naming.stored.theirs
    stored = chain(((stored_name(name), weight) for name, weight in weights), base.vision_weights())
    modelopt.write_weights(folder, (record_format(*pair) for pair in stored))
    config = read_json(base.folder / "config.json")
    for part in (config, config.get("text_config", {})):
        part.pop("quantization_config", None)
        part.update({key: 0 for key in _PREDICTION_LAYERS if part.get(key)})
    if any(each.quantized for each in formats.values()):
        config["quantization_config"] = modelopt.quantization_config(formats)
    write_json(folder / "config.json", config)
