"""Reserves one slot, a GPU or a core, for each process, and puts the actors on them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from postrain.cluster.calls import Actor, call_handle
from postrain.cluster.faults import ActorLost, trainer_name
from postrain.cluster.host import Host, Place
from postrain.cluster.waiting import Wait
from postrain.config import Config
from postrain.errors import PostrainError, first_line

# Ranks address their GPU by number, because NCCL and vLLM's all-reduce must see their peers' GPUs as well.
_KEEP_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
# Megatron would use a GPU that it can see, even beside a model on the CPU.
_HIDE_GPUS = {"CUDA_VISIBLE_DEVICES": "-1"}
_START_S = 300


def _succeed(handle: Any, before: Place) -> Any:
    return call_handle(handle, lambda host: host.succeed(before))


class Placement:
    """The job's actors, each on its slot. `actors` lists the trainer's ranks, and then those of each replica."""

    def __init__(self, config: Config, environment: dict[str, str], resource: str, group: Any, logs: Path) -> None:
        self._config = config
        self._environment = environment
        self._resource = resource
        self._group = group
        workers = config.trainer.workers
        rollout = config.rollout
        samplers = [f"rollout-{replica}-{rank}" for replica in range(rollout.workers) for rank in range(rollout.ranks)]
        names = [*map(trainer_name, range(workers)), *samplers]
        self._await_slots()
        firsts = {slot: self._host(slot) for slot in range(config.devices)}
        all_shared = len(names) == 2 * config.devices  # so that the second actors need not wait to learn their slots
        seconds = {slot: self._host(slot) for slot in firsts} if all_shared else {}
        found = self._places([call_handle(handle, lambda host: host.place()) for handle in firsts.values()], names)
        # Ray hands out slots in any order. Neighbouring ranks, which talk most, must share a node.
        order = sorted(firsts, key=lambda slot: (found[slot].address, found[slot].node, found[slot].gpu))
        slots = order[:workers] + order[0 if config.cluster.colocate else workers :][: len(samplers)]
        handles = [firsts.pop(slot, None) or seconds.get(slot) or self._host(slot) for slot in slots]
        places = self._places([call_handle(handle, lambda host: host.place()) for handle in handles], names)
        self.actors: list[Actor[Any]] = [
            Actor(name, handle, slot, place, logs / f"{name}.log")
            for name, handle, slot, place in zip(names, handles, slots, places, strict=True)
        ]

    @property
    def wait(self) -> Wait:
        return Wait(self.actors, self._config.cluster.timeout_s, self._config.cluster.silence_s)

    @property
    def trainers(self) -> list[Actor[Any]]:
        return self.actors[: self._config.trainer.workers]

    @property
    def replicas(self) -> list[list[Actor[Any]]]:
        return list(map(list, batched(self.actors[self._config.trainer.workers :], self._config.rollout.ranks)))

    def replace(self, names: Collection[str]) -> list[Actor[Any]]:
        """Ends these actors and the others of their process groups, and returns their empty successors."""
        groups = (self.trainers, *self.replicas)
        old = [actor for group in groups if any(actor.name in names for actor in group) for actor in group]
        for actor in old:
            ray.kill(actor.handle)
        self._await_slots()  # Ray moves those of a lost node to another
        handles = [self._host(actor.slot) for actor in old]
        asked = [_succeed(handle, actor.place) for handle, actor in zip(handles, old, strict=True)]
        places = self._places(asked, [actor.name for actor in old])
        new = {a.name: replace(a, handle=h, place=p) for a, h, p in zip(old, handles, places, strict=True)}
        self.actors = [new.get(actor.name, actor) for actor in self.actors]
        return list(new.values())

    def _await_slots(self) -> None:
        wait = self._config.cluster.wait_s
        resource = self._resource
        try:
            ready = self._group.wait(wait)
        except Exception as error:  # Ray raises a plain one
            raise PostrainError(f"Ray has dropped this job, as when its own node fails: {first_line(error)}") from None
        if not ready:
            has = ray.cluster_resources().get(resource, 0)
            free = ray.available_resources().get(resource, 0)
            raise PostrainError(
                f"This layout needs {self._config.devices} {resource}s. After cluster.wait_s={wait:g}, the cluster has "
                f"{has:g}, of which {free:g} are free. Add nodes, or lower trainer.workers and rollout.workers. "
                "Each of rollout.workers takes rollout.tp x rollout.dp."
            )

    def _host(self, slot: int) -> Any:
        gpu = self._resource == "GPU"
        share = {"num_cpus": 0, "num_gpus": 0.5, "runtime_env": _KEEP_GPUS_VISIBLE} if gpu else {"num_cpus": 0.5}
        strategy = PlacementGroupSchedulingStrategy(self._group, slot)
        environment = self._environment if gpu else self._environment | _HIDE_GPUS
        return ray.remote(Host).options(**share, scheduling_strategy=strategy).remote(environment)

    def _places(self, asked: list[Any], names: list[str]) -> list[Place]:
        try:
            return ray.get(asked, timeout=max(self._config.cluster.wait_s, _START_S))
        except ray.exceptions.RayError as error:
            raise ActorLost(f"Ray could not start {', '.join(names)}: {first_line(error)}", names) from None


@contextmanager
def placed(config: Config, environment: dict[str, str], logs: Path) -> Iterator[Placement]:
    """Reserves the slots and starts empty actors on them, for the length of the block."""
    cluster = config.cluster
    slots = config.devices
    gpus = ray.cluster_resources().get("GPU", 0)
    gpu = cluster.device == "cuda" or (cluster.device == "auto" and gpus > 0)
    if gpu and gpus < slots and cluster.address is None:
        raise PostrainError(
            f"This layout needs {slots} GPUs, and this machine has {gpus:g}. "
            "Set cluster.address to use a Ray cluster, or cluster.device=cpu for a small model."
        )
    if cluster.offload and not gpu:
        raise PostrainError("cluster.offload=true moves weights off a GPU, and this run uses none.")
    resource = "GPU" if gpu else "CPU"
    group = ray.util.placement_group([{resource: 1}] * slots, "PACK")
    try:
        yield Placement(config, environment, resource, group, logs)
    finally:
        ray.util.remove_placement_group(group)  # which ends its actors
