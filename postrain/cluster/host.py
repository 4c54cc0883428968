"""The Ray actor. It is placed first, and then builds a trainer rank or a sampler rank and forwards calls to it."""

import importlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.utils import get_num_cpus, set_kill_on_parent_death_linux

from postrain.cluster.faults import crash
from postrain.cluster.pulse import start_beating
from postrain.errors import PostrainError
from postrain.memory.hardware import Hardware, this_machine
from postrain.models.architecture import Architecture
from postrain.support.redaction import redacted

PINNED = ("postrain", "torch", "ray", "vllm", "megatron-core", "transformers")
_STORES: list[object] = []  # each serves for as long as it is referenced


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    cores: int
    gpu: int | None  # as CUDA numbers it in this process
    pid: int
    started: float  # which tells the process from a later one with its id
    pulse: str


class Host:
    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        _keep_temporary_files_with_rays()
        # Ray's own watch on its daemon is a thread, which would not end a frozen process or free its GPU.
        set_kill_on_parent_death_linux()
        self._pulse = ray.get_runtime_context().get_actor_id()
        start_beating(self._pulse)

    def place(self) -> Place:
        gpu = None
        if assigned := ray.get_gpu_ids():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",").index(str(assigned[0])) if visible else int(assigned[0])
        node = ray.get_runtime_context().get_node_id()
        address = ray.util.get_node_ip_address()
        started = psutil.Process().create_time()
        return Place(node, address, usable_cores(), gpu, os.getpid(), started, self._pulse)

    def succeed(self, before: Place) -> Place:
        """Returns once the actor that had this slot can neither write a file nor hold memory."""
        place = self.place()
        with suppress(psutil.NoSuchProcess):
            if before.node == place.node and (process := psutil.Process(before.pid)).create_time() == before.started:
                process.kill()
                while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    time.sleep(0.05)
        return place

    def roll_call(self) -> None:
        """Returns once the calls before it have."""

    def serve_rendezvous(self, address: str) -> str:
        """Starts the store at which a process group meets, and returns its URL. This process must be its rank 0.

        Any connection could take a port that was only found free. PyTorch gives rank 0 the store that runs already.
        """
        from torch.distributed import TCPStore

        store = TCPStore(address, 0, is_master=True, wait_for_workers=False, multi_tenant=True)
        _STORES.append(store)
        return f"tcp://{address}:{store.port}"

    def missing(self, *paths: Path) -> list[Path]:
        return [path for path in paths if not path.exists()]

    def versions(self) -> dict[str, str]:
        return installed_versions()

    def hardware(self, devices_per_node: int) -> Hardware:
        return this_machine(self.place().gpu, devices_per_node)

    def kernel_downloads(self, architecture: Architecture) -> str | None:
        """Raises if this node lacks kernels that it cannot download, and warns if it can."""
        import torch

        from postrain.sampler.downloads import check_kernel_downloads

        torch.cuda.set_device(self.place().gpu)  # or FlashInfer might take memory on another rank's GPU
        return check_kernel_downloads(architecture, torch.cuda.get_device_capability())

    def imported(self, *modules: str) -> list[str]:
        return [module for module in modules if module in sys.modules]

    def build(self, factory: str, log: Path, threads: int, *args: Any) -> None:
        """`factory` is `module:name`, so that only this process imports its engine."""
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self.use_threads(threads)
        module, _, name = factory.partition(":")
        self._name = log.stem
        with self._explained("build"):
            self._engine = getattr(importlib.import_module(module), name)(*args)

    def use_threads(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)

    def call(self, method: str, *args: Any) -> Any:
        with self._explained(method):
            return getattr(self._engine, method)(*args)

    @contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        try:
            yield
        except PostrainError:
            raise
        except Exception as error:
            with suppress(OSError):
                print(redacted(traceback.format_exc()), file=sys.stderr, flush=True)
            raise crash(self._name, method, f"{type(error).__name__}: {redacted(str(error).strip()):.500}") from None


def _keep_temporary_files_with_rays() -> None:
    """An actor is killed, so its libraries never remove their temporary folders. Compiled kernels are to stay."""
    compiled = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    tempfile.tempdir = ray._private.worker._global_node.get_temp_dir_path()


def installed_versions() -> dict[str, str]:
    return {package: version(package) for package in PINNED}


def usable_cores() -> int:
    """Ray's count respects a container's quota, and the affinity mask a scheduler's allocation."""
    return min(len(os.sched_getaffinity(0)), get_num_cpus(override_docker_cpu_warning=True))
