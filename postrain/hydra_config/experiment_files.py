"""Reads the YAML files of experiments for Hydra.

Hydra's own reader nests an experiment's settings under `experiment` unless the file starts with `# @package _global_`.
This one needs no such line, and its errors say what to change in a file.
"""

import re
from contextlib import AbstractContextManager
from importlib.resources import files
from pathlib import Path

import yaml
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from postrain.compat.hydra import using_config_reader
from postrain.config import Config
from postrain.errors import PostrainError, first_line
from postrain.support.files import read_text

_PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)\s*$", re.MULTILINE)


def _parse_settings(path: Path, text: str) -> DictConfig:
    """Returns the settings in a file's text, or raises an error that names the file."""
    try:
        settings = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        advice += " The file has no-break spaces, which YAML takes for letters." if "\xa0" in text else ""
        raise PostrainError(f"{path}{line} is not valid YAML: {error.problem}.{advice}") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise PostrainError(f"{path} is not a valid config: {first_line(error)}") from None
    except AssertionError:  # OmegaConf's word for a file that holds one number
        settings = None
    if not isinstance(settings, DictConfig):
        raise PostrainError(f"{path} must hold settings by name.")
    if dotted := [key for key in settings if "." in str(key)]:
        raise PostrainError(f"{path}: {dotted[0]!s} is for the command line. Here, indent each key under its section.")
    if "defaults" in settings and not OmegaConf.is_list(settings.defaults):
        raise PostrainError(f"{path}: defaults must be a list, with a dash before each name.")
    return settings


def _load_config(source: ConfigSource, config_path: str) -> ConfigResult:
    """Returns a file's settings, with the "package": the place in the config at which Hydra merges them."""
    name = Path(config_path.removesuffix(".yaml") + ".yaml")
    folder = files(source.path) if source.scheme() == "pkg" else source.path
    if not (path := Path(str(folder), name)).is_file():
        raise ConfigLoadError(f"Config not found : {path}")
    text = read_text(path)
    declared = _PACKAGE.search(text)
    # A file in a folder such as experiment/algo/ is Hydra's way to hold that section alone.
    usual = "_global_" if name.parts[0] == "experiment" and name.parent.name not in vars(Config()) else None
    header = {"package": declared[1] if declared else usual}
    return ConfigResult(source.provider, source.full_path(), _parse_settings(path, text), header)


def reading_experiments() -> AbstractContextManager[None]:
    """Has Hydra read its files with this module's reader in the block."""
    return using_config_reader(_load_config)
