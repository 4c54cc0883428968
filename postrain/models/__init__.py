"""Describes models without an engine, and reads and writes their checkpoints.

`read_architecture` turns a folder's config.json into an `Architecture`, through one of the `families`. Each kind of
attention is a class in `attention`. `weights.BaseWeights` reads the tensors.
"""

import math
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.models.architecture import Architecture, constants
from postrain.models.families import FAMILIES
from postrain.support.files import read_json


def read_config(folder: Path) -> Any:
    """Returns transformers' config object, which fills in defaults and older spellings."""
    from transformers import CONFIG_MAPPING

    path = folder / "config.json"
    raw = read_json(path)
    if str(raw.get("model_type")) not in FAMILIES:
        raise PostrainError(
            f"{path}: the architecture {raw.get('model_type')} is not supported. postrain trains {', '.join(FAMILIES)}."
        )
    try:
        return CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
    except Exception as error:  # transformers' validators share no base class
        raise PostrainError(f"{path} is not a valid {raw['model_type']} config: {error}") from None


def read_architecture(folder: Path, layers: int | None = None) -> Architecture:
    """Describes the model in `folder` from its config.json. With `layers`, the model ends after so many."""
    config = read_config(folder)
    invalid = f"{folder / 'config.json'} is not a valid {config.model_type} config"
    try:
        architecture = FAMILIES[config.model_type](config)
    except (TypeError, ZeroDivisionError) as error:
        raise PostrainError(f"{invalid}: a number in it is null or 0 ({error}).") from None
    for name, value in constants(architecture).items():
        if type(value) not in (int, float) or not (
            0 < value < math.inf or (name, value) == ("experts.shared_width", 0)
        ):
            raise PostrainError(f"{invalid}: it gives {name} as {value!r:.40}.")
    return architecture if layers is None else architecture.first_layers(layers)
