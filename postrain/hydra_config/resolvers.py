"""The functions that postrain's own YAML files call, as `${postrain.NAME:ARGUMENTS}`."""

import os
from typing import Any

from omegaconf import DictConfig, OmegaConf

_PRESET = "postrain.preset"


def _with_preset(key: str, value: Any, otherwise: Any, *, _parent_: DictConfig) -> Any:
    """Returns `value` for as long as the section's `key` is the experiment's `${postrain.preset:...}`.

    A value that suits only the experiment's own `key` thus gives way when the user sets that key.
    """
    written = dict(_parent_.items_ex(resolve=False, keys=[key]))[key]
    return value if _PRESET in str(written) else otherwise


def register() -> None:
    OmegaConf.register_new_resolver("postrain.expanduser", os.path.expanduser, replace=True)
    OmegaConf.register_new_resolver("postrain.max", lambda *values: max(values), replace=True)
    OmegaConf.register_new_resolver(_PRESET, lambda value: value, replace=True)
    OmegaConf.register_new_resolver("postrain.with_preset", _with_preset, replace=True)
