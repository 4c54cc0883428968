"""Describes the machine that the doctor runs on. It must work where PyTorch does not even import."""

import os
import platform
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from postrain.errors import PostrainError, first_line
from postrain.memory.hardware import GB, host_memory
from postrain.support.redaction import HIDDEN

_DRIVER = Path("/proc/driver/nvidia/version")
_PACKAGES = ("postrain", "torch", "triton", "ray", "vllm", "megatron-core", "transformers")
_GPU_PACKAGES = ("transformer-engine", "tilelang", "flashinfer-python", "nvidia-nccl-cu13")
_SHOWN_VARIABLE = re.compile(
    r"(CUDA|NCCL|GLOO|VLLM|RAY|FLASHINFER|TRITON|PYTORCH|NVTE|POSTRAIN)_\w+"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|HF_HOME|HF_HUB_OFFLINE|SLURM_JOB_NUM_NODES"
)
_SECRET_VARIABLE = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL")


def counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(names).items())


def gpu_count() -> int:
    """Also counts GPUs that PyTorch cannot use, so that the doctor fails on them and does not pass on the CPU."""
    try:
        import torch
    except Exception:  # the doctor's first check imports it again, and reports this
        return 0
    return torch.cuda.device_count()


def usable_gpus() -> str:
    """Names this machine's GPUs, and raises if PyTorch cannot use them."""
    import torch

    if not gpu_count():
        return "none visible on this machine"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        needs = f"It needs a driver for CUDA {torch.version.cuda}."
        raise PostrainError(f"PyTorch cannot use this machine's GPUs. {needs}\n{first_line(error)}") from None
    cards = map(torch.cuda.get_device_properties, range(gpu_count()))
    return counted(f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / GB:.0f} GB)" for card in cards)


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _driver() -> str:
    found = re.search(r"\b\d+\.\d+(\.\d+)?\b", _DRIVER.read_text()) if _DRIVER.exists() else None
    return f"NVIDIA driver {found[0]}" if found else "no NVIDIA driver"


def _free_space(folders: Iterable[Path]) -> str:
    present = (folder for folder in folders if folder.is_dir())
    return ", ".join(f"{shutil.disk_usage(folder).free / GB:.0f} GB in {folder}" for folder in present)


def _variables() -> str:
    names = sorted(filter(_SHOWN_VARIABLE.fullmatch, os.environ))
    return " ".join(f"{name}={HIDDEN if _SECRET_VARIABLE.search(name) else os.environ[name]}" for name in names)


def describe(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each line of the page's head. `folder` is where the run would write."""
    system = f"{platform.system()} {platform.release()} {platform.machine()}, Python {platform.python_version()}"
    yield "Machine", f"{system}, {len(os.sched_getaffinity(0))} cores, {host_memory() / GB:.0f} GB, {_driver()}"
    yield "Free", _free_space([folder, Path(tempfile.gettempdir()), Path("/dev/shm")])
    yield "Packages", ", ".join(map(_version, _PACKAGES + _GPU_PACKAGES))
    yield "Variables", _variables() or "none that matter"
