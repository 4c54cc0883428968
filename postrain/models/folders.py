"""Finds the folder behind `model.path`: a local one, a download from the hub, or one that postrain makes and caches."""

import hashlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.models.download import download
from postrain.models.quantize import quantize_model
from postrain.models.tiny import TINY_GLM, TINY_QWEN, write_random_model
from postrain.models.weights import BaseWeights, has_weights, needed_files
from postrain.models.writing import COMPANION_FILES
from postrain.support.cache import cache_folder, leave, note_of
from postrain.support.files import locking, remove_drafts
from postrain.support.heap import return_free_memory
from postrain.support.progress import progress
from postrain.support.tensor_files import verify_tensors

TINY = "tiny-glm"
_RANDOM_MODELS = {TINY: TINY_GLM, "tiny-qwen": TINY_QWEN}


def is_folder(path: str) -> bool:
    return Path(path).expanduser().is_dir()


def locate(path: str, weights: bool = True, layers: int | None = None) -> Path:
    """Returns the folder for `model.path`, after making or downloading it if need be.

    Of a hub model it fetches the config and tokenizer, and the weights of all layers, of the first few or of none.
    """
    folder = Path(path).expanduser()
    if is_folder(path):
        return folder.absolute()
    if config := _RANDOM_MODELS.get(path):
        return _cached(f"{path}-{hashlib.sha256(repr(config).encode()).hexdigest()[:12]}", partial(_make_tiny, config))
    if path.startswith(("/", ".", "~")) or folder.exists() or path.count("/") != 1:
        raise PostrainError(f"{path} is neither a model folder nor a hub name such as owner/model.")
    folder = download(path, list(COMPANION_FILES), is_large=False)
    if weights and not has_weights(folder, layers):
        return download(path, [*COMPANION_FILES, *(file.name for file in needed_files(folder, layers))], is_large=True)
    return folder


def quantized_copy(folder: Path) -> Path:
    """Returns a cached copy of the model with NVFP4 experts, or the folder itself if it is NVFP4 already."""
    base = BaseWeights(folder)
    if base.quantized:
        return folder
    # The fingerprint only samples the weights; sizes and times also notice a file that was edited in place.
    stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.iterdir())]
    key = hashlib.sha256(repr((base.fingerprint(), stats)).encode()).hexdigest()[:12]
    return _cached(f"{base.architecture.model_type}-nvfp4-{key}", lambda target: quantize_model(folder, target))


def verify_weights(folder: Path, layers: int | None = None) -> None:
    """Checks the weight files. A file is read whole the first time, and again whenever it has been written to."""

    def verify(path: Path) -> None:
        stat = path.stat() if path.exists() else None
        if not (note := note_of("verified", path.resolve(), stat and (stat.st_size, stat.st_ctime_ns))).exists():
            verify_tensors(path)
            leave(note)

    with ThreadPoolExecutor() as threads:
        checks = [threads.submit(verify, path) for path in needed_files(folder, layers)]
        with progress("Checking the weights", lambda: (sum(each.done() for each in checks), len(checks)), "files"):
            try:
                for check in checks:
                    check.result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    target = cache_folder() / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        return target
    with locking(target.with_name(f".{name}.lock"), wait=True):
        if not target.exists():
            remove_drafts(target.parent, name)
            make(target)
            return_free_memory()  # or the driver would keep gigabytes of freed memory for the whole run
    return target


def _make_tiny(config: dict[str, Any], target: Path) -> None:
    with tempfile.TemporaryDirectory() as source:
        write_random_model(Path(source), config)
        quantize_model(Path(source), target)
