"""The machines that a plan is made for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from postrain.config import Config
from postrain.errors import PostrainError, suggest

GB = 10**9
_MIB = 1 << 20
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Gpu(NamedTuple):
    """A kind of GPU: its memory as `nvidia-smi` reports it, and its peak rates per second by NVIDIA's data sheets."""

    memory_bytes: int
    flops: float  # of dense products in bfloat16
    memory_bandwidth: float
    nvlink_bandwidth: float  # in one direction


GPUS = {
    "H100": Gpu(81_559 * _MIB, 989e12, 3.35e12, 450e9),
    "H200": Gpu(143_771 * _MIB, 989e12, 4.8e12, 450e9),
    "B200": Gpu(183_359 * _MIB, 2250e12, 8e12, 900e9),
    "B300": Gpu(275_040 * _MIB, 2250e12, 8e12, 900e9),
}


@dataclass(frozen=True)
class Hardware:
    """The devices and nodes of a plan. All devices are taken to be alike."""

    gpu: str | None  # without one, everything is in host memory
    gpu_bytes: int
    host_bytes: int | None  # of one node, if known
    devices_per_node: int
    gpus: int | None = None  # how many the plan may use, if `memory.gpus` limits that

    @property
    def rated_as(self) -> str:
        """The entry of `GPUS` whose rates estimate this GPU's time. One that is not listed counts as an H100."""
        return next((name for name in GPUS if name in (self.gpu or "")), "H100")


def host_memory() -> int:
    """Returns the bytes of memory that this machine has, or its container's limit if that is lower."""
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def this_machine(gpu: int | None, devices_per_node: int) -> Hardware:
    """Describes this machine, with its GPU of the index `gpu` or without one."""
    if gpu is None:
        return Hardware(None, 0, host_memory(), devices_per_node)
    import torch

    properties = torch.cuda.get_device_properties(gpu)
    return Hardware(properties.name, properties.total_memory, host_memory(), devices_per_node)


def described(config: Config) -> Hardware:
    """Returns the hardware that the `memory` keys describe. What they leave open is taken from this machine."""
    memory = config.memory
    hardware = _named_or_present(config)
    if memory.host_gb:
        hardware = replace(hardware, host_bytes=int(memory.host_gb * GB))
    if hardware.gpu:
        size = int(memory.gpu_gb * GB) if memory.gpu_gb else hardware.gpu_bytes
        return replace(hardware, gpu_bytes=size, gpus=memory.gpus)
    if memory.gpus or memory.gpu_gb:
        advice = "cluster.device=cuda" if config.cluster.device == "cpu" else f"memory.gpu to one of {', '.join(GPUS)}"
        raise PostrainError(f"memory.gpus and memory.gpu_gb describe GPUs, and this plan is for a CPU. Set {advice}.")
    return hardware


def _named_or_present(config: Config) -> Hardware:
    import torch

    memory = config.memory
    device = config.cluster.device
    if device == "cpu":
        return this_machine(None, config.devices)
    if memory.gpu:
        if (name := memory.gpu.upper()) not in GPUS:
            raise PostrainError(f"memory.gpu={memory.gpu} is not known. {suggest(name, GPUS)}")
        return Hardware(name, GPUS[name].memory_bytes, None, memory.gpus_per_node)
    if torch.cuda.is_available():
        return this_machine(0, torch.cuda.device_count())
    if memory.gpu_gb:
        return Hardware("GPU", int(memory.gpu_gb * GB), None, memory.gpus_per_node)
    if device == "cuda":
        raise PostrainError(f"This machine has no GPU to plan for. Set memory.gpu to one of {', '.join(GPUS)}.")
    return this_machine(None, config.devices)
