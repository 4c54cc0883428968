"""Checks for the attention kernels that FlashInfer downloads as vLLM starts, since compute nodes are often offline."""

import os
from pathlib import Path

import requests

from postrain.errors import PostrainError
from postrain.models.architecture import Architecture

_BLACKWELL = 10
_TIMEOUT_SECONDS = 5
_ADVICE = "Run `python -m flashinfer download-kernels` in this environment, on a machine that is online."


def check_kernel_downloads(architecture: Architecture, capability: tuple[int, int]) -> str | None:
    """Raises if a sampler on this node would need kernels that it neither has nor can download.

    `capability` is the card's, from `torch.cuda.get_device_capability`. Returns a warning for the user if the sampler
    may have to download any. On Blackwell this imports vLLM and FlashInfer.
    """
    if capability[0] != _BLACKWELL:
        return None
    from vllm import envs

    # With this variable, the user tells vLLM that the kernels are in place.
    if envs.VLLM_HAS_FLASHINFER_CUBIN or not _uses_downloaded_kernels(architecture):
        return None
    from flashinfer.artifacts import ArtifactPath
    from flashinfer.jit import cubin_loader

    name = f"{ArtifactPath.TRTLLM_GEN_FMHA}checksums.txt"
    manifest = cubin_loader.FLASHINFER_CUBIN_DIR / name
    if manifest.is_file() and _has_all_kernels(manifest):
        return None
    needs = f"On this GPU, vLLM runs {architecture.model_type} on FlashInfer's attention kernels"
    obstacle = _obstacle(cubin_loader.safe_urljoin(cubin_loader.FLASHINFER_CUBINS_REPOSITORY, name))
    if obstacle is None:
        return f"{needs}, and will download those that it lacks while it holds the GPUs. {_ADVICE}"
    if manifest.is_file():  # an earlier run may have fetched just those that this one needs
        return f"{needs}. Only some are in {manifest.parent}, and {obstacle}. {_ADVICE}"
    raise PostrainError(f"{needs}. They are not in {cubin_loader.FLASHINFER_CUBIN_DIR}, and {obstacle}. {_ADVICE}")


def _uses_downloaded_kernels(architecture: Architecture) -> bool:
    """Follows vLLM's choice of an attention backend on Blackwell, for a KV cache in bfloat16."""
    from vllm.utils.flashinfer import has_flashinfer_cubin

    return architecture.attention.uses_flashinfer_downloads(has_flashinfer_cubin())


def _has_all_kernels(manifest: Path) -> bool:
    """Each line of the manifest is a checksum and a file's name."""
    kernels = [word for word in manifest.read_text(errors="replace").split() if word.endswith(".cubin")]
    return bool(kernels) and all((manifest.parent / kernel).is_file() for kernel in kernels)


def _obstacle(source: str) -> str | None:
    """Says why FlashInfer could not fetch `source`, which is a URL or a file's path."""
    if os.environ.get("FLASHINFER_NO_DOWNLOAD"):
        return "FLASHINFER_NO_DOWNLOAD is set"
    if Path(source).is_file():
        return None
    try:
        with requests.get(source, timeout=_TIMEOUT_SECONDS, stream=True) as response:
            failure = None if response.ok else f"status {response.status_code}"
    except requests.RequestException as error:
        failure = type(error).__name__  # its message may hold a mirror's password
    return failure and f"this node cannot download them ({failure})"
