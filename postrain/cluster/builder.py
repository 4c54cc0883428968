"""Builds the engines in empty actors, and connects them with those that are running."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from postrain.cluster.calls import Actor, Call, ask, start
from postrain.cluster.engines import Engines, threads_of
from postrain.errors import PostrainError
from postrain.memory.plan import Plan

_TRAINER = "postrain.trainer.trainer:Trainer"
_SAMPLER = "postrain.sampler.sampler:Sampler"


@dataclass(frozen=True)
class Builder:
    engines: Engines
    model_folder: Path
    plan: Plan
    scratch: Path

    def build(self, empty: Sequence[Actor]) -> None:
        """`empty` are whole process groups. The samplers end up with the memory of any shared GPUs."""
        engines = self.engines
        self._require_shared_files(empty)
        new_trainers = engines.trainers[0] in empty
        if engines.take_turns and not new_trainers:
            engines.on_trainers("release")
        cache = self.plan.kv_cache_bytes, self.plan.cache_limits(before_trainer=new_trainers)
        calls = [
            call
            for replica in engines.replicas
            if replica[0] in empty
            for call in self._build(replica, engines.samplers, _SAMPLER, *cache)
        ]
        if new_trainers:
            if engines.take_turns:  # the trainer loads into the room of the KV cache
                engines.finish_loading(calls)
                engines.on_samplers("release")
            calls += self._build(engines.trainers, engines.trainers, _TRAINER)
        engines.finish_loading(calls)
        engines.hand_to_samplers()
        if not engines.on_gpus and not engines.config.cluster.address:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                engines.on_samplers("share_weights", Path(folder))
                engines.on_trainers("share_weights", Path(folder))
        if engines.collective:
            self._open_channel()

    def _require_shared_files(self, actors: Sequence[Actor]) -> None:
        found = self.engines.finish(ask(actors, "missing", self.model_folder, actors[0].log.parent))
        for actor, missing in zip(actors, found, strict=True):
            if missing:
                raise PostrainError(
                    f"{actor.name} on {actor.place.address} cannot see {missing[0]}. "
                    "The model and run.dir must be on a file system that all nodes share, at the same path."
                )

    def _build(self, ranks: list[Actor], peers: list[Actor], factory: str, *args: Any) -> list[Call]:
        rendezvous = self._rendezvous(ranks[0])
        calls = []
        for rank, actor in enumerate(ranks):
            device = "cpu" if actor.place.gpu is None else f"cuda:{actor.place.gpu}"
            arguments = (self.engines.config, self.model_folder, device, rank, rendezvous, *args)
            calls += ask([actor], "build", factory, actor.log, threads_of(actor, peers), *arguments)
        return calls

    def _rendezvous(self, leader: Actor) -> str:
        if self.engines.config.cluster.address:
            return self.engines.finish_loading(ask([leader], "serve_rendezvous", leader.place.address))[0]
        return f"file://{tempfile.mkdtemp(dir=self.scratch)}/store"

    def _open_channel(self) -> None:
        """Colocated ranks of the same number share a device."""
        engines = self.engines
        cluster = self.engines.config.cluster
        engines.finish(ask(engines.actors, "roll_call"))  # the others would wait in vain for one that is gone
        lenders = min(len(engines.trainers), len(engines.samplers)) if cluster.colocate else 0
        members = engines.samplers + engines.trainers[lenders:]
        ends = [(actor, number, False) for number, actor in enumerate(members)]
        ends += [(actor, number, True) for number, actor in enumerate(engines.trainers[:lenders])]
        rendezvous = self._rendezvous(members[0])
        wait = cluster.timeout_s
        calls = [start([actor], "open_channel", rendezvous, n, len(members), lends, wait) for actor, n, lends in ends]
        engines.finish_together([call for (call,) in calls])
