"""What the driver's handles on the trainer and on the samplers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from postrain.cluster.calls import Actor, Call, call_engines, call_hosts
from postrain.cluster.placement import Placement
from postrain.cluster.waiting import Wait


class ActorGroup[Engine](ABC):
    """Ranks that get the same calls. A group stays valid when its actors are replaced."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    @property
    @abstractmethod
    def actors(self) -> list[Actor[Engine]]:
        """The ranks in order."""

    @property
    def wait(self) -> Wait:
        return self._placement.wait

    def start[Result](self, call: Callable[[Engine], Result], ranks: slice = slice(None)) -> list[Call[Result]]:
        """Starts a call on all ranks, or on some, and does not wait for it."""
        return call_engines(self.actors[ranks], call)

    def run[Result](self, call: Callable[[Engine], Result]) -> list[Result]:
        """Makes a call on all ranks, and returns their results in order."""
        return self.wait.finish(self.start(call))

    def roll_call(self, wait: Wait) -> None:
        """Returns once every rank has ended its earlier calls."""
        wait.finish(call_hosts(self.actors, lambda host: host.roll_call()))
