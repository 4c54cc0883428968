"""The trainer and the samplers together, and how they share devices and cores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from postrain.adapter.spec import AdapterSpec
from postrain.cluster.calls import Actor, Call, call_hosts
from postrain.cluster.placement import Placement
from postrain.cluster.samplers import SamplerGroup
from postrain.cluster.trainers import TrainerGroup
from postrain.cluster.waiting import Wait
from postrain.cluster.weight_sync import WeightSync
from postrain.config import Config
from postrain.memory.audit import Audit


def threads_of(actor: Actor[Any], peers: Sequence[Actor[Any]]) -> int:
    """Returns an actor's share of its node's cores. `peers` are the actors that compute at the same time."""
    return max(1, actor.place.cores // sum(peer.place.address == actor.place.address for peer in peers))


class Engines:
    """The driver's handle on all actors.

    Colocated engines take turns with their devices' memory. After its sampling, a step makes these calls:

        engines.hand_to_trainers()
        metrics = engines.trainers.update(samples, step)
        engines.hand_to_samplers()
        engines.weight_sync.push(step)
    """

    def __init__(self, config: Config, spec: AdapterSpec, placement: Placement) -> None:
        self.config = config
        self.placement = placement
        self.trainers = TrainerGroup(placement, spec)
        self.samplers = SamplerGroup(placement)
        self.weight_sync = WeightSync(self.trainers, self.samplers, spec, config.cluster)

    @property
    def actors(self) -> list[Actor[Any]]:
        """The trainer's ranks, and then the samplers'."""
        return self.placement.actors

    @property
    def wait(self) -> Wait:
        return self.placement.wait

    def share_cores(self, concurrent: bool) -> None:
        """Gives each side all of a node's cores, unless both compute at the same time."""
        sides: list[list[Actor[Any]]] = [self.trainers.actors, self.samplers.actors]
        for side in sides:
            peers = self.actors if concurrent else side
            self.wait.finish([_use_threads(actor, threads_of(actor, peers)) for actor in side])

    def audit(self) -> tuple[list[Audit], list[Audit]]:
        """Returns what the trainer's ranks hold, and what the samplers' do. All look at the same time."""
        of_trainers = self.trainers.start(lambda rank: rank.audit())
        audits = self.wait.finish(of_trainers + self.samplers.start(lambda rank: rank.audit()))
        return audits[: len(of_trainers)], audits[len(of_trainers) :]

    def hand_to_trainers(self) -> None:
        """Gives the trainer the memory of the devices that both sides share. A CPU run makes the same calls."""
        if self.config.cluster.colocate:
            self.samplers.release()
            self.trainers.restore()

    def hand_to_samplers(self) -> None:
        """Gives that memory back to the samplers, for their KV cache."""
        if self.config.cluster.colocate:
            self.trainers.release()
            self.samplers.restore()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Gives the trainer the shared devices for the length of the block."""
        self.hand_to_trainers()
        yield
        self.hand_to_samplers()


def _use_threads(actor: Actor[Any], threads: int) -> Call[None]:
    return call_hosts([actor], lambda host: host.use_threads(threads))[0]
