"""What passes between the driver and a worker."""

import asyncio
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from postrain.tasks import user_code
from postrain.tasks.user_modules import Snapshot


class Callee(Protocol):
    """One function as a worker holds it. Its calls return what went wrong in it, and do not raise."""

    def describe(self) -> Any:
        """Returns what the driver needs to know of the function."""

    def call(self, arguments: Any, runner: asyncio.Runner) -> Any:
        """Makes a call that has the process to itself, outside of any event loop."""

    async def call_beside_others(self, arguments: Any) -> Any:
        """Makes a call on the event loop that is running."""


@dataclass(frozen=True)
class Setup:
    """Tells a worker which functions to import. The first worker fills the snapshots from the user's files."""

    key: ClassVar[str]  # the setting that has the names
    stall_advice: ClassVar[str]
    names: list[str]
    snapshots: list[Snapshot | None]

    def load(self, name: str, snapshot: Snapshot | None) -> Callee:
        """Imports a function, in the worker. Raises a `PostrainError` if that fails."""
        raise NotImplementedError


def snapshots_for(names: list[str]) -> list[Snapshot | None]:
    """Returns an empty snapshot for each `file.py:name`, which the files of one folder share."""
    folders = {name: user_code.folder_of(name) for name in names if ".py:" in name}
    by_folder = {folder: Snapshot(folder) for folder in folders.values()}
    return [by_folder[folders[name]] if name in folders else None for name in names]


class Start(NamedTuple):
    """A worker's first message. It replies with the snapshots, and with the functions' descriptions if asked."""

    setup: Setup
    is_multiplexed: bool
    describes: bool


class Job(NamedTuple):
    """One call of the function with this index."""

    function: int
    arguments: Any
    timeout_s: float


class Lost(NamedTuple):
    """Stands for the reply of a worker that hung or died. `late` says that it ran out of time."""

    reason: str
    late: bool

    @classmethod
    def after(cls, timeout_s: float) -> Self:
        return cls(f"took more than {timeout_s:g} seconds", late=True)
