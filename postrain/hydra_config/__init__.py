"""Turns Hydra's command line, a saved config.yaml or a `Config` from Python into a checked `Config`."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from postrain.config import Config, RolloutConfig
from postrain.errors import PostrainError, first_line
from postrain.hydra_config import resolvers
from postrain.hydra_config.experiment_files import reading_experiments
from postrain.hydra_config.overrides import check_key, parse_overrides, quote, unreadable
from postrain.hydra_config.validation import validate
from postrain.monitor.console import say
from postrain.support.files import read_yaml

ConfigStore.instance().store("schema", Config)
resolvers.register()


@contextmanager
def explained() -> Iterator[None]:
    """Turns Hydra's and OmegaConf's errors into short ones."""
    try:
        with reading_experiments():
            yield
    except (HydraException, OmegaConfBaseException) as error:
        inner = error.__cause__ or error.__context__
        cause = inner if isinstance(error, HydraException) and isinstance(inner, OmegaConfBaseException) else error
        if isinstance(cause, MissingMandatoryValue):
            raise PostrainError(f"{cause.full_key} is not set. Set it, or start from +experiment=smoke.") from None
        if isinstance(cause, OmegaConfBaseException):
            check_key(str(cause.full_key or "run"))
            raise PostrainError(f"{cause.full_key or 'The config'}: {first_line(cause)}") from None
        if isinstance(error, OverrideParseException):  # from hydra.sweeper.params
            raise unreadable(error.override) from None
        raise PostrainError(str(error).partition("Config search path")[0].strip()) from None


def to_config(composed: DictConfig) -> Config:
    """Resolves the interpolations in what Hydra has composed, and returns it as a checked `Config`."""
    with explained():
        plain = OmegaConf.to_container(copy.deepcopy(composed), resolve=True, throw_on_missing=True)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain))
    assert isinstance(config, Config)
    validate(config)
    return config


def load_config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """Returns the config that `python -m postrain.run` would run with these arguments.

        config = load_config(["+experiment=quickstart", "optim.lr=1e-4"])

    Args:
        overrides: One `key=value` each, as on the command line.
        config_dir: A folder whose `experiment/NAME.yaml` files `+experiment=NAME` can also name.

    Raises:
        PostrainError: A key does not exist, or a value has the wrong type or is outside its limits.
    """
    arguments = [str(override.input_line) for override in parse_overrides(overrides)]
    search = [f"hydra.searchpath=[{quote(f'file://{config_dir}')}]"] if config_dir else []
    with explained(), initialize_config_module("postrain.configs", version_base="1.3"):
        return to_config(compose("config", [*search, *arguments]))


def _literal(value: Any) -> Any:
    """Returns plain values for OmegaConf. They are resolved already, so `${` in them is escaped as text."""
    if is_dataclass(value):
        value = vars(value)  # with any key that was set by mistake
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value


def _drop_preset_dp_beside_tp(rollout: RolloutConfig) -> None:
    """Does for a config that was changed after composing what `resolvers.py` does for the command line."""
    if rollout.tp > 1 and rollout.dp == rollout.preset_dp:
        say(f"With rollout.tp={rollout.tp}, rollout.dp is 1. To keep {rollout.dp}, set rollout.preset_dp to null.")
        rollout.dp = 1


def checked(settings: Config | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Returns a copy of the settings with the overrides, and checks keys, types and values as the command line does."""
    with explained():
        merged = OmegaConf.merge(OmegaConf.structured(Config), _literal(settings))
        for override in parse_overrides(overrides):
            OmegaConf.update(merged, override.key_or_group, override.value(), merge=False)
        config = OmegaConf.to_object(merged)
    assert isinstance(config, Config)
    _drop_preset_dp_beside_tp(config.rollout)
    validate(config)
    return config


def saved_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Reads a run's config.yaml, applies the overrides and checks the result."""
    return checked(read_yaml(path), overrides)
