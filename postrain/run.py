"""`python -m postrain.run +experiment=NAME [key=value ...]` trains."""

import os
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from postrain import signals
from postrain.config import Config, changed
from postrain.errors import PostrainError
from postrain.hydra_config import explained, parse_overrides, to_config
from postrain.tracking.console import reported, say

if TYPE_CHECKING:
    from postrain.session import Session


def train(config: Config) -> None:
    """Runs or resumes one job."""
    with _session(None) as session:
        session.train(config)


def _session(group: str | None) -> "Session":
    # Imported here, so that a mistake on the command line is reported without waiting for PyTorch.
    from postrain.session import Session

    return Session(group)


def _arm_name(swept: set[str]) -> str:
    overrides = parse_overrides(HydraConfig.get().overrides.task)
    name = ",".join(f"{o.key_or_group}={o.get_value_string()}" for o in overrides if o.key_or_group in swept)
    return name.replace(os.sep, "_")


def _sweep(arms: dict[str, Config], folder: Path) -> None:
    failed = []
    with _session(f"{folder.parent.name}/{folder.name}") as session:
        for number, (name, config) in enumerate(arms.items(), 1):
            say(f"Arm {number} of {len(arms)}: {name}")
            try:
                session.train(changed(config, {"run.dir": str(folder / name)}))
            except Exception as error:
                if signals.pending():
                    raise
                say(f"Error: {error}" if isinstance(error, PostrainError | OSError) else traceback.format_exc())
                failed.append(name)
    if failed:
        listed = "".join(f"\n  {name}" for name in failed)
        raise PostrainError(f"These arms failed:{listed}\nThe same command with run.dir={folder} resumes the sweep.")


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them
    with reported(), signals.caught(defer=False):
        arguments = get_args_parser().parse_args()
        swept = {o.key_or_group for o in parse_overrides(arguments.overrides) if o.is_sweep_override()}
        if "run.dir" in swept:
            raise PostrainError("run.dir cannot be swept: each arm gets a folder of its own under it.")
        arms: dict[str, Config] = {}
        folders: list[Path] = []

        # Hydra only composes here, so that a mistake in the last arm shows before the first one trains.
        @hydra.main("pkg://postrain.configs", "config", version_base="1.3")
        def compose(composed: DictConfig) -> None:
            with reported(), signals.caught(defer=False):  # or Hydra would put a line of its own before the message
                arms[_arm_name(swept)] = to_config(composed)
                if swept:
                    folders.append(Path(HydraConfig.get().sweep.dir).expanduser().absolute())

        with explained():
            compose()
        if folders:
            _sweep(arms, folders[0])
        elif arms:
            train(arms[""])


if __name__ == "__main__":
    main()
