"""Finds changes that make a run fit, by planning them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from postrain.config import Config, as_overrides, changed, value_of
from postrain.memory.hardware import GPUS, Hardware
from postrain.memory.plan import make_plan
from postrain.models.architecture import Architecture
from postrain.models.layout import Layout, layout_fault, rollout_fault
from postrain.nvfp4.formats import FormatLookup

Change = dict[str, Any]
_MOST_WORKERS = 64


def _candidates(config: Config, hardware: Hardware) -> Iterator[Change]:
    """Yields changes to the config that may make it fit, from the cheapest to the dearest."""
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
    if hardware.gpu:
        yield free | {"cluster.offload": config.cluster.colocate}
        yield free | {"cluster.colocate": False}
    yield free | {"rollout.max_tokens": max(1, rollout.max_tokens // 2)}
    if hardware.gpu:
        yield from ({"memory.gpu": name} for name, size in GPUS.items() if size > hardware.gpu_bytes)
        for workers in (2**power for power in range(_MOST_WORKERS.bit_length())):
            for tp in (8, 4, 2, 1) if workers > config.trainer.workers else ():
                layout = {"trainer.workers": workers, "trainer.tp": tp, "trainer.ep": workers, "trainer.pp": 1}
                yield free | layout | {"rollout.workers": 1, "rollout.tp": workers, "rollout.expert_parallel": True}


def remedies(config: Config, architecture: Architecture, formats: FormatLookup, hardware: Hardware) -> list[str]:
    """Returns up to three sets of overrides, each of which is enough to make the run fit."""
    found: list[Change] = []
    for candidate in _candidates(config, hardware):
        change = {key: value for key, value in candidate.items() if value != value_of(config, key)}
        if not change or any(earlier.keys() <= change.keys() for earlier in found):
            continue
        other = changed(config, change)
        gpu = change.get("memory.gpu")
        if layout_fault(architecture, Layout.of(other.trainer)) or rollout_fault(architecture, other.rollout):
            continue
        machine = replace(hardware, gpu=gpu, gpu_bytes=GPUS[gpu]) if gpu else hardware
        if not make_plan(other, architecture, formats, machine).faults():
            found.append(change)
        if len(found) == 3:
            break
    return [as_overrides(change) for change in found]
