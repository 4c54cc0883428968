"""Checks what is installed and imported in each actor."""

from typing import Any

from postrain.cluster.calls import Actor, call_hosts
from postrain.cluster.engines import Engines
from postrain.cluster.host import installed_versions
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.monitor.console import say

_TRAINING_ONLY = ("megatron", "transformer_engine")


def check_versions(engines: Engines, actors: list[Actor[Any]]) -> None:
    """Raises if a node has other versions of the pinned packages than the driver."""
    ours = installed_versions()
    found = engines.wait.finish(call_hosts(actors, lambda host: host.versions()))
    for actor, theirs in zip(actors, found, strict=True):
        for package, version in theirs.items():
            if version != ours[package]:
                where = f"{actor.name} on {actor.place.address}"
                raise PostrainError(f"{where} has {package} {version}, but the driver {ours[package]}. Install one.")


def check_kernel_files(engines: Engines, architecture: Architecture) -> list[str]:
    """Asks a sampler on each GPU node whether it has the kernels that vLLM would download. Returns their warnings."""
    asked = {actor.place.node: actor for actor in engines.samplers.actors if actor.place.gpu is not None}
    calls = call_hosts(asked.values(), lambda host: host.kernel_downloads(architecture))
    warnings = sorted(set(filter(None, engines.wait.for_loading().finish(calls))))  # it may import vLLM
    for warning in warnings:
        say(warning)
    return warnings


def check_sampler_imports(engines: Engines) -> None:
    """Raises if a sampler has imported a training library. Transformer Engine changes PyTorch's and NCCL's state."""
    samplers = engines.samplers.actors
    found = engines.wait.finish(call_hosts(samplers, lambda host: host.imported(*_TRAINING_ONLY)))
    for actor, modules in zip(samplers, found, strict=True):
        if modules:
            raise PostrainError(f"{actor.name} has imported {modules[0]}, which is for training only. Find the plugin.")
