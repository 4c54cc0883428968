"""What is installed and imported in each actor."""

from postrain.cluster.calls import Actor, ask
from postrain.cluster.engines import Engines
from postrain.cluster.host import installed_versions
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.monitor.console import say

_TRAINING_ONLY = ("megatron", "transformer_engine")


def check_versions(engines: Engines, actors: list[Actor]) -> None:
    ours = installed_versions()
    for actor, theirs in zip(actors, engines.finish(ask(actors, "versions")), strict=True):
        for package, version in theirs.items():
            if version != ours[package]:
                where = f"{actor.name} on {actor.place.address}"
                raise PostrainError(f"{where} has {package} {version}, but the driver {ours[package]}. Install one.")


def check_kernel_files(engines: Engines, architecture: Architecture) -> list[str]:
    """Asks a sampler on each GPU node whether it has the kernels that vLLM would download. Returns their warnings."""
    asked = {actor.place.node: actor for actor in engines.samplers if actor.place.gpu is not None}
    calls = ask(asked.values(), "kernel_downloads", architecture)
    engines.finish_loading(calls)  # it may import vLLM
    warnings = sorted(set(filter(None, engines.finish(calls))))
    for warning in warnings:
        say(warning)
    return warnings


def check_sampler_imports(engines: Engines) -> None:
    """Transformer Engine in particular changes PyTorch's and NCCL's state as it is imported."""
    found = engines.finish(ask(engines.samplers, "imported", *_TRAINING_ONLY))
    for actor, modules in zip(engines.samplers, found, strict=True):
        if modules:
            raise PostrainError(f"{actor.name} has imported {modules[0]}, which is for training only. Find the plugin.")
