"""All that postrain takes from Hydra's private API, and its patches of Hydra.

A mistake in a command is reported before PyTorch and Ray are loaded, so this module must import neither.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import get_args_parser
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource

from postrain.compat.patching import patched


def parse_command_line() -> Namespace:
    """Parses `sys.argv` as `hydra.main` will. `overrides` holds the `key=value` arguments, and `multirun` is `-m`."""
    return get_args_parser().parse_args()


def using_command_line(argv: list[str]) -> AbstractContextManager[None]:
    """Gives `hydra.main` another command line in the block. It takes no arguments, and always reads `sys.argv`."""
    return patched(sys, "argv", argv)


@contextmanager
def using_config_reader(load_config: Callable[[ConfigSource, str], ConfigResult]) -> Iterator[None]:
    """Has Hydra read each YAML file, of a folder or a package, with `load_config(source, config_path)` in the block.

    A plugin can add a scheme, but cannot take over `file://`, which `--config-dir` uses, or `pkg://`. The patch ends
    with the block because the calling program may use Hydra for configs of its own.
    """
    Plugins.instance()  # which registers the sources
    folders, packages = map(SourcesRegistry.instance().resolve, ("file", "pkg"))
    with patched(folders, "load_config", load_config), patched(packages, "load_config", load_config):
        yield


def is_builtin_plugin(target: str) -> bool:
    """Returns whether the `_target_` of a launcher or a sweeper names one that comes with Hydra."""
    return target.startswith("hydra._internal.core_plugins.")
