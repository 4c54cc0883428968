"""From Hydra's command line to a checked `Config`."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from postrain.config import Config
from postrain.errors import PostrainError, first_line, suggest
from postrain.files import read_yaml
from postrain.validation import validate

ConfigStore.instance().store("schema", Config)


def _check_key(key: str) -> None:
    node: Any = Config()
    walked: list[str] = []
    for part in key.split("."):
        if not is_dataclass(node):
            return  # data.generator takes any keys
        names = [field.name for field in fields(node)]
        if part not in names:
            choices = [".".join([*walked, name]) for name in names]
            raise PostrainError(f"There is no setting {key}. {suggest('.'.join([*walked, part]), choices)}")
        node = getattr(node, part)
        walked.append(part)


def parse_overrides(arguments: Sequence[str]) -> list[Any]:
    """Also refuses unknown keys. Hydra would advise adding them with a plus sign, after which they did nothing."""
    try:
        overrides = OverridesParser.create().parse_overrides(list(arguments))
    except OverrideParseException as error:
        raise PostrainError(
            f"Cannot read the argument {error.override}. Write key=value, and quote a value that has commas, "
            """brackets or other signs twice: key="'a, b'"."""
        ) from None
    for override in overrides:
        if override.key_or_group.partition(".")[0].partition("/")[0] not in ("experiment", "hydra"):
            _check_key(override.key_or_group)
    return overrides


@contextmanager
def explained() -> Iterator[None]:
    """Turns Hydra's and OmegaConf's errors into short ones."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        if isinstance(cause, MissingMandatoryValue):
            raise PostrainError(f"{cause.full_key} is not set. Set it, or start from +experiment=smoke.") from None
        if isinstance(cause, OmegaConfBaseException):
            _check_key(str(cause.full_key or "run"))
            raise PostrainError(f"{cause.full_key or 'The config'}: {first_line(cause)}") from None
        raise PostrainError(str(error).partition("Config search path")[0].strip()) from None


def to_config(composed: DictConfig) -> Config:
    with explained():
        plain = OmegaConf.to_container(copy.deepcopy(composed), resolve=True, throw_on_missing=True)
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain))
    assert isinstance(config, Config)
    validate(config)
    return config


def load_config(overrides: Sequence[str], config_dir: str | None = None) -> Config:
    """The config that `python -m postrain.run` would run with these arguments."""
    parse_overrides(overrides)
    search = [f"hydra.searchpath=['file://{config_dir}']"] if config_dir else []
    with explained(), initialize_config_module("postrain.configs", version_base="1.3"):
        return to_config(compose("config", [*search, *overrides]))


def _literal(value: Any) -> Any:
    """A saved value is resolved already, so `${` in it is text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def saved_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A run's config.yaml, with changes."""
    with explained():
        merged = OmegaConf.merge(OmegaConf.structured(Config), _literal(read_yaml(path)))
        for override in parse_overrides(overrides):
            OmegaConf.update(merged, override.key_or_group, override.value(), merge=False)
        config = OmegaConf.to_object(merged)
    assert isinstance(config, Config)
    validate(config)
    return config
