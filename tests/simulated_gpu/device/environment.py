"""Builds the stand-in for the CUDA driver, and gives the environment variables under which a process uses it."""

import os
import re
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
LIBRARY_NAMES = ("libcudart.so.13", "libcuda.so.1", "libnccl.so.2", "libnvidia-ml.so.1")

# Functions that driver/ does not define. Any that neither pattern matches fails, and says so.
LAUNCHES = re.compile(r"cublas(LtMatmul$|.*(gemm|gemv|dot))|(cu|cuda)Launch(Cooperative)?Kernel", re.I)
NOTHING_TO_DO = re.compile(
    r"__cuda|cublas|cuda(Event|Stream|Graph|UserObject|Profiler|FuncSet|IpcGetEvent|ThreadExchange)"
    r"|cu(Init|CtxSet|CtxSynchronize|MemSetAccess|TensorMapEncode|Logs)"
    r"|nccl(Group|Send|Recv|AlltoAll|Comm(Abort|Destroy|Finalize|Suspend|Resume))"
)


@dataclass(frozen=True)
class Card:
    name: str
    major: int
    multiprocessors: int
    bytes: int


H100 = Card("NVIDIA H100 80GB HBM3", 9, 132, 81559 << 20)
B200 = Card("NVIDIA B200", 10, 148, 183359 << 20)


def _functions():
    libraries = [NVIDIA / "cu13/lib" / name for name in ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")]
    listed = subprocess.check_output(["nm", "-Dj", "--defined-only", *libraries, NVIDIA / "nccl/lib/libnccl.so.2"])
    exported = re.findall(r"^((?:__cuda|cuda|nccl|cublas)[A-Z]\w*)", listed.decode(), re.MULTILINE)
    declared = re.findall(r"\bcu[A-Z]\w+", (NVIDIA / "cu13/include/cuda.h").read_text())
    return sorted({*exported, *declared} - {"cublasLtGetVersion", "cublasGetProperty"})


def _default(function):
    if LAUNCHES.match(function):
        body = "simulated_launches++; return 0;"
    elif NOTHING_TO_DO.match(function):
        body = "return 0;"
    else:
        body = f"return not_simulated(__func__, {5 if function.startswith('nccl') else 801});"
    return f"__attribute__((weak)) long {function}() {{ {body} }}\n"


def build_driver(folder):
    """Compiles one library into `folder`, which answers to all of `LIBRARY_NAMES`."""
    library, *aliases = (folder / name for name in LIBRARY_NAMES)
    header = "extern long simulated_launches;\nint not_simulated(const char *, int);\n"
    (folder / "defaults.c").write_text(header + "".join(map(_default, _functions())))
    (folder / "versions").write_text(f"{library.name} {{ }};")
    sources = [*HERE.glob("driver/*.c"), folder / "defaults.c"]
    includes = [f"-I{NVIDIA / package / 'include'}" for package in ("cu13", "nccl")]
    linking = f"-Wl,-soname,{library.name},--version-script,{folder / 'versions'}"
    subprocess.run(["cc", "-shared", "-fPIC", *includes, linking, "-o", library, *sources], check=True)
    for alias in aliases:
        alias.symlink_to(library)
    return folder


@dataclass(frozen=True)
class Node:
    """A machine with `count` cards. Its `folder` lies beside those of the cluster's other nodes."""

    driver: Path
    folder: Path
    card: Card
    count: int
    engine_ranks: int = 1

    def environment(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "SIMULATED_GPU_NAME": self.card.name,
            "SIMULATED_GPU_MAJOR": self.card.major,
            "SIMULATED_GPU_MULTIPROCESSORS": self.card.multiprocessors,
            "SIMULATED_GPU_BYTES": self.card.bytes,
            "SIMULATED_GPU_COUNT": self.count,
            "SIMULATED_GPU_ENGINE_RANKS": self.engine_ranks,
            "SIMULATED_GPU_NODE": self.folder,
            "SIMULATED_GPU_NETWORK": self.folder.parent,
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.count))),
            "LD_LIBRARY_PATH": self.driver,
            "LD_PRELOAD": " ".join(LIBRARY_NAMES),
            "PYTHONPATH": os.pathsep.join(map(str, (HERE / "site", HERE.parents[2]))),
            # Or FlashInfer would ask NVIDIA's server for kernels.
            "VLLM_HAS_FLASHINFER_CUBIN": 1,
            "FLASHINFER_NO_DOWNLOAD": 1,
            "VLLM_ALLREDUCE_USE_FLASHINFER": 0,  # which reaches into the other ranks' memory
            "OMP_WAIT_POLICY": "passive",  # many small operations, in more processes than there are cores
            "VLLM_CACHE_ROOT": self.driver / "vllm",
            "FLASHINFER_WORKSPACE_BASE": self.driver,
        }
        return {name: str(value) for name, value in settings.items()}

    def occupy(self, size, card=0):
        """Takes memory on a card, as another program would."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"held-{card}-{os.getpid()}").open("w") as entry:
            entry.truncate(size)

    def peak_bytes(self, card=0):
        """The most that all processes together have held on a card."""
        return (self.folder / f"peak-{card}").stat().st_size
