"""Gives the samplers the trainer's adapter. None of it passes through the driver."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import ray

from postrain.adapter.channel import Membership
from postrain.adapter.spec import AdapterSpec, Probe
from postrain.cluster.calls import Actor, Call, call_engines, call_hosts
from postrain.cluster.faults import ActorLost
from postrain.cluster.samplers import SamplerGroup
from postrain.cluster.trainers import TrainerGroup
from postrain.config import ClusterConfig

if TYPE_CHECKING:
    from postrain.sampler.sampler import Sampler
    from postrain.trainer.trainer import Trainer


def _join(actor: "Actor[Trainer | Sampler]", membership: Membership) -> Call[None]:
    return call_engines([actor], lambda rank: rank.open_channel(membership))[0]


class WeightSync:
    """Moves the adapter through a collective of both sides, or with `cluster.sync=object_store` through Ray."""

    def __init__(
        self, trainers: TrainerGroup, samplers: SamplerGroup, spec: AdapterSpec, config: ClusterConfig
    ) -> None:
        self._trainers = trainers
        self._samplers = samplers
        self._spec = spec
        self._config = config
        self.uses_collective = config.sync != "object_store"

    def push(self, version: int, probe: Probe | None = None) -> None:
        """Sends the adapter, or a probe in its place, a bucket of layers at a time. Samples then carry `version`."""
        if not self._samplers.actors:
            return
        # A sampler that is gone must not draw the others into a broadcast.
        self._samplers.roll_call(self._samplers.wait.interruptible())
        for layers in self._spec.buckets():
            if self.uses_collective:
                self._broadcast(version, layers, probe)
            else:
                self._pass_through_ray(version, layers, probe)

    def _broadcast(self, version: int, layers: range, probe: Probe | None) -> None:
        trainers = self._trainers
        headers = trainers.wait.as_arguments(trainers.start(lambda rank: rank.post_adapter(layers, probe)))
        sending = trainers.start(lambda rank: rank.send_adapter(*headers))
        receiving = self._samplers.start(lambda rank: rank.receive_adapter(version, layers, *headers))
        self._finish_collective(sending + receiving)

    def _pass_through_ray(self, version: int, layers: range, probe: Probe | None) -> None:
        trainers = self._trainers
        shards = trainers.wait.as_arguments(trainers.start(lambda rank: rank.adapter_shard(layers, probe)))
        self._samplers.run(lambda rank: rank.load_adapter(version, layers, *shards))

    def open_channel(self, rendezvous_at: Callable[[Actor[Any]], str]) -> None:
        """Makes the collective's process group anew. `rendezvous_at` returns a URL for a group with that leader."""
        trainers = self._trainers.actors
        samplers = self._samplers.actors
        # The others would wait in vain for an actor that is gone.
        self._trainers.wait.finish(call_hosts([*trainers, *samplers], lambda host: host.roll_call()))
        # Colocated ranks of the same number share a device, on which the sampler's sends for both.
        colocated = min(len(trainers), len(samplers)) if self._config.colocate else 0
        world_size = len(samplers) + len(trainers) - colocated
        rendezvous = rendezvous_at(samplers[0])

        def member(rank: int, via_ipc: bool = False) -> Membership:
            return Membership(rendezvous, rank, world_size, via_ipc, self._config.timeout_s)

        members: list[Actor[Trainer | Sampler]] = [*samplers, *trainers[colocated:]]
        calls = [_join(actor, member(rank)) for rank, actor in enumerate(members)]
        calls += [_join(actor, member(rank, via_ipc=True)) for rank, actor in enumerate(trainers[:colocated])]
        self._finish_collective(calls)

    def _finish_collective(self, calls: Sequence[Call[None]]) -> None:
        """Waits for calls on both sides. If one actor is lost, any of the others may be stuck, so all count as lost."""
        wait = self._trainers.wait
        try:
            wait.finish(calls)
        except ActorLost as lost:
            # Free the trainer, so that it can save: gloo gives up when a peer is gone, and NCCL when it is aborted.
            for sampler in self._samplers.actors:
                ray.kill(sampler.handle)
            self._trainers.start(lambda rank: rank.close_channel())
            raise type(lost)(str(lost), (actor.name for actor in wait.actors)) from None
