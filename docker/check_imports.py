"""Checks that what a GPU run needs can be imported together. It needs no GPU, and is the last step of an install."""

import importlib
import re
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

# In a run, postrain imports torch first, which settles which copy of each CUDA library is loaded.
MODULES = (
    "torch",
    "transformer_engine.pytorch",
    "tilelang",
    "postrain.nvfp4.gpu",
    "postrain.trainer.trainer",
    "vllm.entrypoints.llm",
    "flashinfer",
    "postrain.run",
)
PACKAGES = ("postrain", "torch", "transformer-engine", "megatron-core", "vllm", "flashinfer-python", "ray")


def foreign_libraries() -> list[str]:
    """Lists the loaded cuDNN, cuBLAS and NCCL files that are not PyTorch's. Two releases of one do not mix."""
    own = Path(sysconfig.get_path("purelib")).resolve()
    loaded = re.findall(r" (/.*/lib(?:cudnn\w*|cublas\w*|nccl)\.so.*)", Path("/proc/self/maps").read_text())
    return sorted({path for path in loaded if not Path(path).is_relative_to(own)})


def main() -> None:
    for name in MODULES:
        importlib.import_module(name)
    # Megatron-Core hides a failed import, and goes on without the kernels.
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.transformer.experimental_attention_variant.ops.sparse_mla import SparseMLA

    if not HAVE_TE:
        sys.exit("Megatron-Core does not find Transformer Engine.")
    if SparseMLA is None:
        sys.exit("Megatron-Core does not find its sparse attention kernels.")
    if foreign := foreign_libraries():
        cudnn = Path(sysconfig.get_path("purelib"), "nvidia/cudnn")
        sys.exit(
            f"{foreign[0]} is loaded beside PyTorch's own libraries. Transformer Engine prefers the system's cuDNN. "
            f"Before each run:\nexport CUDNN_HOME={cudnn} LD_LIBRARY_PATH={cudnn}/lib:$LD_LIBRARY_PATH"
        )
    print("These import together:", ", ".join(f"{name} {version(name)}" for name in PACKAGES))


if __name__ == "__main__":
    main()
