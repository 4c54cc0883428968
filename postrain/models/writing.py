"""Writes a model's folder from a stream of weights."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from postrain.errors import PostrainError
from postrain.models.weights import module_list
from postrain.nvfp4 import modelopt
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import format_of
from postrain.support.files import read_json, write_json

# What a model needs beside its weights and config: tokenizer, chat template, generation settings and licence.
COMPANION_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*")


def require_empty(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise PostrainError(f"{destination} already exists. Name a new or empty folder.")


def write_model(source: Path, folder: Path, weights: Iterable[tuple[str, Weight]]) -> None:
    """Writes `weights` to the new `folder`, with the config and companion files of the model in `source`.

    The config is changed to say which weights are quantized, and that there are no multi-token prediction layers.
    """
    folder.mkdir()
    for path in (path for pattern in COMPANION_FILES for path in source.glob(pattern)):
        if path.name != "hf_quant_config.json":
            shutil.copyfile(path, folder / path.name)
    packed: dict[str, bool] = {}

    def record_format(name: str, weight: Weight) -> tuple[str, Weight]:
        if len(weight.shape) == 2:
            packed[name] = format_of(weight).quantized
        return name, weight

    modelopt.write_weights(folder, (record_format(*pair) for pair in weights))
    config = read_json(source / "config.json")
    config.pop("quantization_config", None)
    if any(packed.values()):
        config["quantization_config"] = modelopt.quantization_config(module_list(n for n in packed if not packed[n]))
    if config.get("num_nextn_predict_layers"):
        config["num_nextn_predict_layers"] = 0
    write_json(folder / "config.json", config)
