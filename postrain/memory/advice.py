"""Finds changes that make a run fit, by planning them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from postrain.config import as_overrides, changed
from postrain.memory.footprint import ModelFootprint
from postrain.memory.hardware import GPUS, Hardware
from postrain.memory.plan import make_plan
from postrain.memory.search import fastest_layout, needed_changes, smallest_cluster

Change = dict[str, Any]


def _layouts(model: ModelFootprint, hardware: Hardware) -> Iterator[Change]:
    """Yields the fastest layout on the GPUs that the run may use, or else on more of them."""
    config = model.config
    if proposal := fastest_layout(model, hardware, hardware.gpus or config.devices):
        yield proposal.changes_from(config)
    elif proposal := smallest_cluster(model, hardware):
        yield proposal.changes_from(config) | ({"memory.gpus": proposal.plan.devices} if hardware.gpus else {})


def _candidates(model: ModelFootprint, hardware: Hardware) -> Iterator[Change]:
    """Yields changes to the config that may make it fit: another layout, and then settings from cheap to dear."""
    config = model.config
    if hardware.gpu:
        yield from _layouts(model, hardware)
    rollout = config.rollout
    free: Change = {
        "trainer.recompute": True,
        "trainer.micro_batch_tokens": min(config.trainer.micro_batch_tokens, rollout.max_length),
        "rollout.kv_cache_gb": None,
        "cluster.offload": False,
    }
    yield from ({key: value} for key, value in free.items())
    yield free
    yield free | {"lora.expert_layout": "shared_outer"}
    yield free | {"model.dtype": "bfloat16"}
    if hardware.gpu and not config.cluster.share_base:
        yield free | {"cluster.offload": config.cluster.colocate}
        yield free | {"cluster.colocate": False}
    yield free | {"rollout.max_tokens": max(1, rollout.max_tokens // 2)}
    for name, gpu in GPUS.items():
        if hardware.gpu and gpu.memory_bytes > hardware.gpu_bytes:
            yield {"memory.gpu": name, "memory.gpu_gb": None}


def _hardware_after(change: Change, hardware: Hardware) -> Hardware:
    if name := change.get("memory.gpu"):
        return replace(hardware, gpu=name, gpu_bytes=GPUS[name].memory_bytes)
    return replace(hardware, gpus=change.get("memory.gpus", hardware.gpus))


def remedies(model: ModelFootprint, hardware: Hardware) -> list[str]:
    """Returns up to three sets of overrides, each of which is enough to make the run fit."""
    found: list[Change] = []
    for candidate in _candidates(model, hardware):
        change = needed_changes(candidate, model.config)
        if not change or any(earlier.keys() <= change.keys() for earlier in found):
            continue
        other = changed(model.config, change)
        if not make_plan(other, model.architecture, model.formats, _hardware_after(candidate, hardware)).faults():
            found.append(change)
        if len(found) == 3:
            break
    return [as_overrides(change) for change in found]
