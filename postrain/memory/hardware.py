"""The machines that a plan is made for."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from postrain.config import Config
from postrain.errors import PostrainError, suggest

GB = 10**9
GPUS = {"H100": 80 * GB, "H200": 141 * GB, "B200": 180 * GB, "B300": 270 * GB}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    gpu: str | None  # without one, everything is in host memory
    gpu_bytes: int
    host_bytes: int | None  # of one node, if known
    devices_per_node: int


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
    """Returns the hardware that the `memory` keys describe, or else this machine."""
    import torch

    memory = config.memory
    device = config.cluster.device
    host = int(memory.host_gb * GB) if memory.host_gb else None
    if memory.gpu and device != "cpu":
        if (name := memory.gpu.upper()) not in GPUS:
            raise PostrainError(f"memory.gpu={memory.gpu} is not known. {suggest(name, GPUS)}")
        return Hardware(name, GPUS[name], host, memory.gpus_per_node)
    gpu = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not gpu:
        raise PostrainError(f"This machine has no GPU to plan for. Set memory.gpu to one of {', '.join(GPUS)}.")
    here = this_machine(0, torch.cuda.device_count()) if gpu else this_machine(None, config.devices)
    return Hardware(here.gpu, here.gpu_bytes, host or here.host_bytes, here.devices_per_node)
