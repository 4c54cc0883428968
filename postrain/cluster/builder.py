"""Builds the engines in empty actors, and connects them with those that are running."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from postrain.cluster.calls import Actor, Call, call_hosts
from postrain.cluster.engines import Engines, threads_of
from postrain.cluster.expert_sharing import map_experts, unmap_lost_experts
from postrain.cluster.host import RankSetup
from postrain.cluster.pulse import loaded_share
from postrain.errors import PostrainError
from postrain.memory.plan import CacheLimits, Plan
from postrain.support.progress import progress


def _import_trainer(actor: Actor[Any], setup: RankSetup) -> Call[None]:
    return call_hosts([actor], lambda host: host.import_trainer(setup))[0]


@dataclass(frozen=True)
class Builder:
    """Loads the base into actors: into all at the start, and later into those that replace lost ones."""

    engines: Engines
    model_folder: Path
    plan: Plan
    scratch: Path
    shares_experts: bool = False  # whether the trainer maps the samplers' packed experts

    def build(self, empty: Sequence[Actor[Any]]) -> None:
        """Builds whole process groups. The samplers end up with the memory of any shared GPUs."""
        with progress(
            "Loading the weights", lambda: (sum(loaded_share(each.place.pulse) for each in empty), len(empty))
        ):
            self._build(empty)

    def _build(self, empty: Sequence[Actor[Any]]) -> None:
        engines = self.engines
        cluster = engines.config.cluster
        trainers = engines.trainers.actors
        loading = engines.wait.for_loading()
        self._require_shared_files(empty)
        new_trainers = any(trainer in empty for trainer in trainers)
        if self.shares_experts and not new_trainers:
            unmap_lost_experts(engines, empty)
        if cluster.colocate and not new_trainers:
            engines.trainers.release()
        limits = self.plan.cache_limits(before_trainer=new_trainers)
        calls: list[Call[None]] = []
        for replica in engines.samplers.replicas:
            if replica.actors[0] in empty:
                setups = self._setups(replica.actors, peers=engines.samplers.actors)
                calls += map(partial(self._build_sampler, limits=limits), replica.actors, setups)
        if new_trainers:
            setups = self._setups(trainers, peers=trainers)
            calls += map(_import_trainer, trainers, setups)
            if cluster.colocate and trainers[0].place.gpu is not None:  # it loads into the room of the KV cache
                loading.finish(calls)
                engines.samplers.release()
            calls += map(self._build_trainer, trainers, setups)
        loading.finish(calls)
        if self.shares_experts:
            map_experts(engines, empty)
        engines.hand_to_samplers()
        if not (trainers and engines.samplers.actors):
            return
        if trainers[0].place.gpu is None and not cluster.address:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                engines.samplers.share_weights(Path(folder))
                engines.trainers.share_weights(Path(folder))
        if engines.weight_sync.uses_collective:
            engines.weight_sync.open_channel(self._rendezvous)

    def _require_shared_files(self, actors: Sequence[Actor[Any]]) -> None:
        logs = actors[0].log.parent
        found = self.engines.wait.finish(call_hosts(actors, lambda host: host.missing(self.model_folder, logs)))
        for actor, missing in zip(actors, found, strict=True):
            if missing:
                raise PostrainError(
                    f"{actor.name} on {actor.place.address} cannot see {missing[0]}. "
                    "The model and run.dir must be on a file system that all nodes share, at the same path."
                )

    def _setups(self, ranks: Sequence[Actor[Any]], peers: Sequence[Actor[Any]]) -> list[RankSetup]:
        """Describes the ranks of one process group. `peers` are the actors that compute at the same time."""
        rendezvous = self._rendezvous(ranks[0])
        return [
            RankSetup(
                config=self.engines.config,
                model_folder=self.model_folder,
                device="cpu" if actor.place.gpu is None else f"cuda:{actor.place.gpu}",
                rank=rank,
                rendezvous=rendezvous,
                log=actor.log,
                threads=threads_of(actor, peers),
            )
            for rank, actor in enumerate(ranks)
        ]

    def _build_trainer(self, actor: Actor[Any], setup: RankSetup) -> Call[None]:
        return call_hosts([actor], lambda host: host.build_trainer(setup, self.shares_experts))[0]

    def _build_sampler(self, actor: Actor[Any], setup: RankSetup, limits: CacheLimits | None) -> Call[None]:
        return call_hosts([actor], lambda host: host.build_sampler(setup, self.plan.kv_cache_bytes, limits))[0]

    def _rendezvous(self, leader: Actor[Any]) -> str:
        """Returns the URL at which a new process group meets."""
        if self.engines.config.cluster.address:
            calls = call_hosts([leader], lambda host: host.serve_rendezvous(leader.place.address))
            return self.engines.wait.for_loading().finish(calls)[0]
        return f"file://{tempfile.mkdtemp(dir=self.scratch)}/store"
