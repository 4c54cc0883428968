"""Connects each trainer rank with the packed experts of the sampler rank on its device, which owns them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from postrain.cluster.calls import Actor, Call, call_engines
from postrain.cluster.engines import Engines
from postrain.memory.ipc import ExpertHandles

if TYPE_CHECKING:
    from postrain.sampler.sampler import Sampler
    from postrain.trainer.trainer import Trainer


def _pairs_with(engines: Engines, new: Sequence[Actor[Any]]) -> "list[tuple[Actor[Trainer], Actor[Sampler]]]":
    """Returns the two ranks of each device on which either is new. The last samplers may have no trainer rank."""
    pairs = zip(engines.trainers.actors, engines.samplers.actors, strict=False)
    return [(trainer, sampler) for trainer, sampler in pairs if trainer in new or sampler in new]


def unmap_lost_experts(engines: Engines, new: Sequence[Actor[Any]]) -> None:
    """Has running trainer ranks let go of lost samplers' experts. The `new` ones must not have begun to load."""
    trainers = [trainer for trainer, _ in _pairs_with(engines, new)]
    engines.wait.finish(call_engines(trainers, lambda rank: rank.unmap_experts()))


def map_experts(engines: Engines, new: Sequence[Actor[Any]]) -> None:
    """Has the trainer ranks map and verify their samplers' experts, wherever one of the two is `new`."""
    handles = _export_experts(engines, new)
    engines.wait.for_loading().finish(
        [_map(trainer, handles[sampler.name]) for trainer, sampler in _pairs_with(engines, new)]
    )


def _export_experts(engines: Engines, new: Sequence[Actor[Any]]) -> dict[str, ExpertHandles]:
    """Returns every sampler rank's handles. Replicas on one CPU come to share the memory of the oldest."""
    handles = {}
    oldest: dict[tuple[str, int], ExpertHandles] = {}
    for replica in sorted(engines.samplers.replicas, key=lambda replica: replica.actors[0] in new):
        ranks = {(actor.place.node, rank): actor for rank, actor in enumerate(replica.actors)}
        calls = [_export(actor, oldest.get(key)) for key, actor in ranks.items()]
        for key, exported in zip(ranks, engines.wait.for_loading().finish(calls), strict=True):
            handles[ranks[key].name] = exported
            oldest.setdefault(key, exported)
    return handles


def _export(sampler: "Actor[Sampler]", twin: ExpertHandles | None) -> Call[ExpertHandles]:
    return call_engines([sampler], lambda rank: rank.export_experts(twin))[0]


def _map(trainer: "Actor[Trainer]", handles: ExpertHandles) -> Call[None]:
    return call_engines([trainer], lambda rank: rank.map_experts(handles))[0]
