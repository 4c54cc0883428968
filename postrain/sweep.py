"""Collects the arms of a Hydra sweep, however it was declared, and trains one after another."""

import hashlib
import os
import shlex
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from postrain import signals
from postrain.compat.hydra import is_builtin_plugin
from postrain.config import Config, changed
from postrain.errors import PostrainError, with_notes
from postrain.hydra_config.overrides import parse_overrides
from postrain.monitor.console import say

_LONGEST_NAME = 255  # bytes, of a folder


def declared_in_yaml(hydra: Any) -> list[str]:
    """Returns the overrides under `hydra.sweeper.params`."""
    return [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]


def _swept_keys(arguments: Sequence[str]) -> set[str]:
    """Returns the keys whose last override lists several values."""
    last = {override.key_or_group: override for override in parse_overrides(arguments)}
    return {key for key, override in last.items() if override.is_sweep_override()}


def _with_digest(name: str, of: str) -> str:
    """Returns a name that fits a folder and ends in a hash of `of`, for an arm whose own is too long or taken."""
    digest = hashlib.sha256(os.fsencode(of)).hexdigest()[:8]
    return f"{os.fsencode(name)[: _LONGEST_NAME - 9].decode(errors='ignore')}-{digest}"


class Sweep:
    """The jobs, or arms, that Hydra has composed for one command.

    Each arm has a folder under the sweep's, named for the values that differ between arms. `rollout.group_size=4,8`
    gives the folders `rollout.group_size=4` and `rollout.group_size=8`.
    """

    def __init__(self, command_line: Sequence[str]) -> None:
        self._command_line = command_line
        self._swept: set[str] = set()
        self._folder = Path()
        self.arms: dict[str, Config] = {}

    def add(self, config: Config, hydra: Any) -> None:
        """Adds an arm, and gives it its folder. `hydra` is Hydra's own config for the job that composed it."""
        for kind in ("launcher", "sweeper"):
            if not is_builtin_plugin(hydra[kind]._target_):
                raise PostrainError(f"postrain trains a sweep's arms itself. Remove hydra/{kind}.")
        overrides = parse_overrides(hydra.overrides.task)
        in_yaml = declared_in_yaml(hydra)
        if unused := {each.key_or_group for each in parse_overrides(in_yaml)} - {o.key_or_group for o in overrides}:
            raise PostrainError(
                f"Hydra ignores hydra.sweeper.params in an experiment that is itself swept, so {min(unused)} would "
                "not vary. Sweep it on the command line, or run one experiment at a time."
            )
        if not self.arms:
            self._swept = _swept_keys([*in_yaml, *self._command_line])
            self._folder = Path(hydra.sweep.dir).expanduser().absolute()
        if "run.dir" in self._swept:
            raise PostrainError("run.dir cannot be swept: each arm gets a folder of its own under it.")
        varied = [override for override in overrides if override.key_or_group in self._swept]
        values = ",".join(f"{override.key_or_group}={override.get_value_string()}" for override in varied)
        name = values.replace(os.sep, "_")
        config = changed(config, {"run.dir": str(self._folder / name)})
        if len(os.fsencode(name)) > _LONGEST_NAME or self.arms.get(name, config) != config:
            name = _with_digest(name, values)
        self.arms[name] = changed(config, {"run.dir": str(self._folder / name)})

    @property
    def varies(self) -> bool:
        """Whether any key is swept. If none is, a command with `-m` is an ordinary run."""
        return bool(self._swept)

    def train(self) -> None:
        """Trains the arms in turn, in one session. A failed arm does not stop the others, and is reported last."""
        from postrain.session import Session  # late, so that a mistake is reported without waiting for PyTorch

        failed = []
        resuming = f"The same command with {shlex.quote(f'run.dir={self._folder}')} resumes the sweep."
        with Session(f"{self._folder.parent.name}/{self._folder.name}") as session:
            for number, (name, config) in enumerate(self.arms.items(), 1):
                say(f"Arm {number} of {len(self.arms)}: {name}")
                try:
                    with signals.caught(defer=False):
                        session.train(config)
                except signals.Interrupted as stop:
                    stop.add_note(resuming)
                    raise
                except (PostrainError, OSError) as error:
                    say(f"Error: {with_notes(error)}")
                    failed.append(name)
                except Exception:
                    say(traceback.format_exc())
                    failed.append(name)
        if failed:
            listed = "".join(f"\n  {name}" for name in failed)
            raise PostrainError(f"These arms failed:{listed}\n{resuming}")
