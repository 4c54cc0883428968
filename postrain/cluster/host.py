"""The Ray actor. It is placed first, and then builds a trainer rank or a sampler rank and forwards calls to it."""

import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import ray

from postrain.cluster.faults import crash
from postrain.cluster.pulse import start_beating
from postrain.compat.megatron_import import (
    hide_unused_libraries,
    importing_for_a_cpu,
    keep_megatron_out_of_pickled_tensors,
)
from postrain.compat.ray import die_with_parent, node_temp_dir, usable_cpus
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.memory.hardware import Hardware, this_machine
from postrain.memory.plan import CacheLimits
from postrain.models.architecture import Architecture
from postrain.support.importing import lasting_imports
from postrain.support.redaction import redacted

PINNED = ("postrain", "torch", "ray", "vllm", "megatron-core", "transformers")
_STORES: list[object] = []  # each serves for as long as it is referenced


@dataclass(frozen=True)
class Place:
    """Where an actor's process runs."""

    node: str
    address: str
    cores: int
    gpu: int | None  # as CUDA numbers it in this process
    pid: int
    started: float  # which tells the process from a later one with its id
    pulse: str  # its key in `postrain.cluster.pulse`


@dataclass(frozen=True)
class RankSetup:
    """What an empty actor needs to become one rank of an engine."""

    config: Config
    model_folder: Path
    device: str
    rank: int
    rendezvous: str  # the URL at which the engine's ranks meet
    log: Path
    threads: int


class Host:
    """The class that Ray runs in every actor. It answers questions about its machine even before it has an engine."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        _keep_temporary_files_with_rays()
        die_with_parent()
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

    def import_trainer(self, setup: RankSetup) -> None:
        """Does the part of `build_trainer` that takes no memory on the device, and so need not wait for a sampler."""
        with self._building(setup):
            hide_unused_libraries()
            with lasting_imports(), importing_for_a_cpu() if setup.device == "cpu" else nullcontext():
                import postrain.trainer.trainer  # noqa: F401

                if setup.device == "cpu":
                    from postrain.nvfp4.cpu import compile_kernels

                    compile_kernels()
            keep_megatron_out_of_pickled_tensors()

    def build_trainer(self, setup: RankSetup, shares_experts: bool) -> None:
        """Builds the rank, after `import_trainer`."""
        with self._building(setup):
            from postrain.trainer.trainer import Trainer

            self._engine: object = Trainer(
                setup.config, setup.model_folder, setup.device, setup.rank, setup.rendezvous, shares_experts
            )

    def build_sampler(self, setup: RankSetup, kv_cache_bytes: int, limits: CacheLimits | None) -> None:
        with self._building(setup):
            from postrain.sampler.sampler import Sampler

            self._engine = Sampler(
                setup.config, setup.model_folder, setup.device, setup.rank, setup.rendezvous, kv_cache_bytes, limits
            )

    @contextmanager
    def _building(self, setup: RankSetup) -> Iterator[None]:
        """Sets up the process's log and threads. The engine is imported after that, and only in its own process."""
        with setup.log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        os.environ["OMP_NUM_THREADS"] = str(setup.threads)
        self.use_threads(setup.threads)
        self._name = setup.log.stem
        with self._explained("build"):
            yield

    def use_threads(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the engine. `postrain.cluster.calls.call_engines` is the typed way here."""
        with self._explained(method):
            return getattr(self._engine, method)(*args, **kwargs)

    @contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        """Logs the traceback of an unexpected exception, and raises a short error that names the actor instead."""
        try:
            yield
        except PostrainError:
            raise
        except Exception as error:
            with suppress(OSError):
                print(redacted(traceback.format_exc()), file=sys.stderr, flush=True)
            raise crash(self._name, method, f"{type(error).__name__}: {redacted(str(error).strip()):.500}") from None


def _keep_temporary_files_with_rays() -> None:
    """Puts temporary files into Ray's folder, but for compiled kernels. A killed actor would never remove them."""
    compiled = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))
    tempfile.tempdir = node_temp_dir()


def installed_versions() -> dict[str, str]:
    return {package: version(package) for package in PINNED}


def usable_cores() -> int:
    """Returns how many cores both a container's quota and a scheduler's affinity mask allow."""
    return min(len(os.sched_getaffinity(0)), usable_cpus())
