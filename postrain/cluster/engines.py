"""The trainer and the samplers, as the loop sees them."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from postrain import signals
from postrain.adapter.spec import AdapterSpec, Probe
from postrain.cluster.calls import Actor, Call, Wait, ask, start
from postrain.cluster.faults import ActorLost
from postrain.cluster.placement import Placement
from postrain.config import Config
from postrain.errors import PostrainError, first_line
from postrain.samples import Completion, Decoding, Request, Sample
from postrain.store.checkpoints import SaveRequest

_ANSWER_S = 60


def threads_of(actor: Actor, peers: Sequence[Actor]) -> int:
    """`peers` are the actors that compute at the same time."""
    return max(1, actor.place.cores // sum(peer.place.address == actor.place.address for peer in peers))


class Engines:
    def __init__(self, config: Config, spec: AdapterSpec, placement: Placement) -> None:
        self.config = config
        self.spec = spec
        self.placement = placement
        self.dropping = threading.Event()  # while it is set, sampling gives up
        self.on_gpus = self.trainers[0].place.gpu is not None
        self.take_turns = config.cluster.colocate
        self.collective = config.cluster.sync != "object_store"

    @property
    def actors(self) -> list[Actor]:
        return self.placement.actors

    @property
    def trainers(self) -> list[Actor]:
        return self.placement.trainers

    @property
    def replicas(self) -> list[list[Actor]]:
        return self.placement.replicas

    @property
    def samplers(self) -> list[Actor]:
        return self.actors[len(self.trainers) :]

    def cancelled(self) -> bool:
        """Whether to give up what is sampled or loaded. An update or a save is always waited for."""
        return self.dropping.is_set() or signals.pending()

    @property
    def _wait(self) -> Wait:
        return Wait(self.actors, self.config.cluster.timeout_s, self.config.cluster.silence_s)

    def finish(self, calls: Sequence[Call]) -> list[Any]:
        return self._wait.finish(calls)

    def finish_sampling(self, calls: Sequence[Call]) -> list[Any]:
        return replace(self._wait, cancelled=self.cancelled).finish(calls)

    def finish_loading(self, calls: Sequence[Call]) -> list[Any]:
        """An import from a slow file system can hold the GIL, and so stop an actor's pulse, for minutes."""
        return replace(self._wait, cancelled=self.cancelled, silence_s=math.inf).finish(calls)

    def finish_together(self, calls: Sequence[Call]) -> None:
        """Of a collective across both sides. If one actor is lost, any of the others may be stuck in it."""
        try:
            self.finish(calls)
        except ActorLost as lost:
            # Free the trainer, so that it can save: gloo gives up when a peer is gone, and NCCL when it is aborted.
            for sampler in self.samplers:
                ray.kill(sampler.handle)
            start(self.trainers, "close_channel")
            raise type(lost)(str(lost), (actor.name for actor in self.actors)) from None

    def on_trainers(self, method: str, *args: Any) -> list[Any]:
        return self.finish(start(self.trainers, method, *args))

    def on_batch(self, method: str, samples: Sequence[Sample | Sequence[Sample]], *args: Any) -> Any:
        """The samples, which with their routes can be gigabytes, are stored once for all trainer ranks."""
        try:
            stored = ray.put(samples)
        except ray.exceptions.RayError as error:
            advice = "Enlarge /dev/shm, or lower rollout.prompts_per_step."
            raise PostrainError(f"Ray's object store did not take the batch: {first_line(error)} {advice}") from None
        return self.on_trainers(method, stored, *args)[0]

    def on_samplers(self, method: str, *args: Any) -> list[Any]:
        return self.finish(start(self.samplers, method, *args))

    def on_replica(self, replica: int, method: str, *args: Any) -> Any:
        return self.finish_sampling(start(self.replicas[replica], method, *args))[0]

    def _from_trainers(self, method: str, *args: Any) -> list[Any]:
        """References which, as arguments, take the results from actor to actor."""
        return self._wait.finish(start(self.trainers, method, *args), fetch=False)

    def share_cores(self, concurrent: bool) -> None:
        """Each side gets all of a node's cores, unless both compute at the same time."""
        for side in (self.trainers, self.samplers):
            peers = self.actors if concurrent else side
            self.finish([call for actor in side for call in ask([actor], "use_threads", threads_of(actor, peers))])

    def hand_to_trainers(self) -> None:
        """Gives the trainer the memory of the devices that both sides share. A CPU run makes the same calls."""
        if self.take_turns:
            self.on_samplers("release")
            self.on_trainers("restore")

    def hand_to_samplers(self) -> None:
        if self.take_turns:
            self.on_trainers("release")
            self.on_samplers("restore")

    @contextmanager
    def training(self) -> Iterator[None]:
        self.hand_to_trainers()
        yield
        self.hand_to_samplers()

    def sync(self, version: int, probe: Probe | None = None) -> None:
        """Gives every sampler rank the trainer's adapter, a bucket at a time. None of it passes through the driver."""
        self.finish_sampling(
            ask(self.samplers, "roll_call")
        )  # a sampler that is gone must not draw others into a broadcast
        for layers in self.spec.buckets():
            if self.collective:
                parcels = self._from_trainers("post_adapter", layers, probe)
                sending = start(self.trainers, "send_adapter", *parcels)
                self.finish_together(sending + start(self.samplers, "receive_adapter", version, layers, *parcels))
            else:
                self.on_samplers("load_adapter", version, layers, *self._from_trainers("adapter_shard", layers, probe))

    def write_adapter(self, folder: Path) -> None:
        shards = self._from_trainers("adapter_shard", self.spec.layers)
        self.finish(start(self.trainers[:1], "write_adapter", folder, *shards))

    def begin_save(self, order: SaveRequest) -> None:
        shards = self._from_trainers("adapter_shard", self.spec.layers)
        first, *others = self.trainers
        self.finish(start([first], "begin_save", order, *shards) + start(others, "begin_save", order))

    def require_idle_trainers(self) -> None:
        """After a failure, raises unless every rank answers soon. One may be dead, or waiting for another for good."""
        try:
            replace(self._wait, timeout_s=_ANSWER_S).finish(ask(self.trainers, "roll_call"))
        except ActorLost as lost:
            raise ActorLost(f"{', '.join(sorted(lost.names))} did not answer.", lost.names) from None

    def generate(self, groups: Sequence[Sequence[Request]], decoding: Decoding) -> list[Completion]:
        """A group's requests share a prompt, so they go to the same replica."""
        count = len(self.replicas)
        tp = self.config.rollout.tp
        shares = [[request for group in groups[i::count] for request in group] for i in range(min(count, len(groups)))]
        calls = [
            call
            for replica, share in zip(self.replicas, shares, strict=False)
            for call in start(replica, "generate", share, decoding)
        ]
        results = list(map(iter, self.finish_sampling(calls)[::tp]))
        return [next(results[i % count]) for i, group in enumerate(groups) for _ in group]
