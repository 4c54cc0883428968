"""The training command: `python -m postrain.run +experiment=NAME [key=value ...]`. With `-m` it runs a sweep."""

import os
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from postrain import signals
from postrain.compat.hydra import parse_command_line, using_command_line
from postrain.config import Config
from postrain.hydra_config import explained, to_config
from postrain.hydra_config.overrides import parse_overrides, with_quotes
from postrain.monitor.console import reported, say
from postrain.support.importing import lasting_imports
from postrain.support.shutdown import run_and_leave
from postrain.sweep import Sweep, declared_in_yaml


def train(config: Config) -> None:
    """Runs or resumes one job."""
    from postrain.session import Session  # late, so that a mistake is reported without waiting for PyTorch

    with Session() as session:
        session.train(config)


def main() -> None:
    """Composes the config of each job that the command line asks for, and only then trains them."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    with reported(), signals.caught(defer=False):
        arguments = parse_command_line()
        parse_overrides(arguments.overrides, arguments.multirun)
        sweep = Sweep(arguments.overrides)
        configs: list[Config] = []

        # Hydra only composes here, so that a mistake in the last arm shows before the first one trains.
        @hydra.main("pkg://postrain.configs", "config", version_base="1.3")
        def compose(composed: DictConfig) -> None:
            with reported(), signals.caught(defer=False):  # or Hydra would put a line of its own before the message
                configs.append(to_config(composed))
                if HydraConfig.get().mode == RunMode.MULTIRUN:
                    sweep.add(configs[-1], HydraConfig.get())
                elif declared_in_yaml(HydraConfig.get()):
                    say("Warning: this is a single run. Add -m to run the sweep in hydra.sweeper.params.")

        with explained(), using_command_line([with_quotes(word, arguments.multirun) for word in sys.argv]):
            compose()
        if configs:
            with lasting_imports():
                import postrain.session  # noqa: F401
        if sweep.varies:
            sweep.train()
        elif configs:
            train(configs[0])


if __name__ == "__main__":
    run_and_leave(main)
