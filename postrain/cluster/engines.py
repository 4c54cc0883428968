"""The trainer and the samplers, as the loop sees them."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from postrain.adapter.spec import AdapterSpec, Probe
from postrain.cluster.group import Actor, Call, ask, finish, start
from postrain.cluster.placement import Placement
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion, Decoding, Request, Sample
from postrain.tracking.checkpoints import Order

_RESCUE_S = 60
_TRAINER = "postrain.trainer.trainer:Trainer"
_SAMPLER = "postrain.rollout.sampler:Sampler"


def _threads(actor: Actor, peers: Sequence[Actor]) -> int:
    return max(1, actor.place.cores // sum(peer.place.address == actor.place.address for peer in peers))


def _results(calls: Sequence[Call]) -> list[Any]:
    """As arguments, these go from actor to actor."""
    return [call.result for call in calls]


class Engines:
    def __init__(self, config: Config, spec: AdapterSpec, placement: Placement) -> None:
        self.spec, self.cancelled = spec, threading.Event()
        self.config, self.trainers, self.replicas = config, placement.trainers, placement.replicas
        self.samplers = [actor for replica in self.replicas for actor in replica]
        self.actors = self.trainers + self.samplers
        gpu = self.trainers[0].place.gpu is not None
        self._share_gpus = config.cluster.colocate and gpu
        self._collective = config.cluster.sync == "collective" or (config.cluster.sync == "auto" and gpu)

    def finish(self, calls: Sequence[Call]) -> list[Any]:
        return finish(calls, self.config.cluster.timeout_s, self.cancelled)

    def on_trainers(self, method: str, *args: Any) -> list[Any]:
        return self.finish(start(self.trainers, method, *args))

    def on_batch(self, method: str, samples: Sequence[Sample | Sequence[Sample]], *args: Any) -> Any:
        """The samples, which with their routes can be gigabytes, are stored once for all trainer ranks."""
        return self.on_trainers(method, ray.put(samples), *args)[0]

    def on_samplers(self, method: str, *args: Any) -> list[Any]:
        return self.finish(start(self.samplers, method, *args))

    def on_replica(self, replica: int, method: str, *args: Any) -> Any:
        return self.finish(start(self.replicas[replica], method, *args))[0]

    def build(self, model_folder: Path, kv_cache_bytes: int, scratch: Path) -> None:
        logs = self.trainers[0].log.parent
        for actor, missing in zip(
            self.actors, self.finish(ask(self.actors, "missing", model_folder, logs)), strict=True
        ):
            if missing:
                raise PostrainError(
                    f"{actor.name} on {actor.place.address} cannot see {missing[0]}. "
                    "The model and run.dir must be on a file system that all nodes share, at the same path."
                )
        calls = [
            call
            for replica in self.replicas
            for call in self._build(replica, self.samplers, _SAMPLER, model_folder, scratch, kv_cache_bytes)
        ]
        if self._share_gpus:  # the trainer loads into the room of the KV cache
            self.finish(calls)
            self.on_samplers("release")
        self.finish(calls + self._build(self.trainers, self.trainers, _TRAINER, model_folder, scratch))
        self._hand_over_to_samplers()
        if self.trainers[0].place.gpu is None and not self.config.cluster.address:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                self.on_samplers("share_weights", Path(folder))
                self.on_trainers("share_weights", Path(folder))
        if self._collective:
            self._open_channel(scratch)

    def _rendezvous(self, leader: Actor, scratch: Path) -> str:
        if self.config.cluster.address:
            return f"tcp://{leader.place.address}:{self.finish(ask([leader], 'free_port'))[0]}"
        return f"file://{tempfile.mkdtemp(dir=scratch)}/store"

    def _open_channel(self, scratch: Path) -> None:
        """Colocated ranks of the same number share a device."""
        lenders = min(len(self.trainers), len(self.samplers)) if self.config.cluster.colocate else 0
        members = self.samplers + self.trainers[lenders:]
        ends = [(actor, number, False) for number, actor in enumerate(members)]
        ends += [(actor, number, True) for number, actor in enumerate(self.trainers[:lenders])]
        rendezvous, wait = self._rendezvous(members[0], scratch), self.config.cluster.timeout_s
        calls = [start([actor], "open_channel", rendezvous, n, len(members), lends, wait) for actor, n, lends in ends]
        self.finish([call for (call,) in calls])

    def share_cores(self, concurrent: bool) -> None:
        """Each side gets all of a node's cores, unless both compute at the same time."""
        for side in (self.trainers, self.samplers):
            peers = self.actors if concurrent else side
            self.finish([call for actor in side for call in ask([actor], "use_threads", _threads(actor, peers))])

    def _build(
        self, ranks: list[Actor], peers: list[Actor], factory: str, model_folder: Path, scratch: Path, *args: Any
    ) -> list[Call]:
        """`ranks` form one process group. `peers` are the actors that compute at the same time."""
        rendezvous, calls = self._rendezvous(ranks[0], scratch), []
        for rank, actor in enumerate(ranks):
            place = actor.place
            device = "cpu" if place.gpu is None else f"cuda:{place.gpu}"
            arguments = (self.config, model_folder, device, rank, rendezvous, *args)
            calls += ask([actor], "build", factory, actor.log, _threads(actor, peers), *arguments)
        return calls

    def _hand_over_to_samplers(self) -> None:
        if self._share_gpus:
            self.on_trainers("release")
            self.on_samplers("restore")

    @contextmanager
    def training(self) -> Iterator[None]:
        """Gives the trainer the memory of the GPUs that it shares with the samplers."""
        if self._share_gpus:
            self.on_samplers("release")
            self.on_trainers("restore")
        yield
        self._hand_over_to_samplers()

    def sync(self, version: int, probe: Probe | None = None) -> None:
        """Gives every sampler rank the trainer's adapter, a bucket at a time. None of it passes through the driver."""
        for layers in self.spec.buckets():
            if self._collective:
                parcels = _results(start(self.trainers, "post_adapter", layers, probe))
                sending = start(self.trainers, "send_adapter", *parcels)
                self.finish(sending + start(self.samplers, "receive_adapter", version, layers, *parcels))
            else:
                shards = _results(start(self.trainers, "adapter_shard", layers, probe))
                self.on_samplers("load_adapter", version, layers, *shards)

    def _shards(self) -> list[Any]:
        return _results(start(self.trainers, "adapter_shard", self.spec.layers))

    def write_adapter(self, folder: Path) -> None:
        self.finish(start(self.trainers[:1], "write_adapter", folder, *self._shards()))

    def begin_save(self, order: Order) -> None:
        shards, (first, *others) = self._shards(), self.trainers
        self.finish(start([first], "begin_save", order, *shards) + start(others, "begin_save", order))

    def rescue_save(self) -> None:
        """After a failure, gives a save that has begun some time to end. The trainer may be dead or stuck."""
        with suppress(PostrainError):
            finish(start(self.trainers, "finish_save", True), _RESCUE_S, self.cancelled)

    def generate(self, groups: Sequence[Sequence[Request]], decoding: Decoding) -> list[Completion]:
        """A group's requests share a prompt, so they go to the same replica."""
        count, tp = len(self.replicas), self.config.rollout.tp
        shares = [[request for group in groups[i::count] for request in group] for i in range(min(count, len(groups)))]
        calls = [
            start(replica, "generate", share, decoding) for replica, share in zip(self.replicas, shares, strict=False)
        ]
        results = [iter(result) for result in self.finish([call for replica in calls for call in replica])[::tp]]
        return [next(results[i % count]) for i, group in enumerate(groups) for _ in group]
