"""A checkpoint's manifest: all of its state that is not a tensor, and the means to tell that it is whole."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, some_of
from postrain.files import read_json, write_json

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
DIGESTS_FILE = "digests.json"


@dataclass(frozen=True)
class SavedPart:
    """What one trainer rank wrote: the checksum of each file, and for each tensor a digest by global expert number."""

    checksums: dict[str, str]
    digests: dict[str, dict[int, int]]


@dataclass(frozen=True)
class Progress:
    """Where a run stands. Every random choice derives from `seed` and these counters."""

    seed: int
    step: int = 0  # also the position in the learning-rate schedule
    optimizer_steps: int = 0
    prompts_used: int = 0


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    base_fingerprint: str
    lora: dict[str, Any]


@dataclass(frozen=True)
class Order:
    """What a save writes, and the checkpoints that it removes once it has succeeded."""

    folder: Path
    manifest: Manifest
    adapter: Path
    obsolete: Sequence[Path] = ()


def remove_checkpoint(folder: Path) -> None:
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))  # never half a checkpoint by its name


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest, parts: Sequence[SavedPart]) -> None:
    digests: dict[str, dict[int, int]] = {}
    for part in parts:
        for key, experts in part.digests.items():
            digests.setdefault(key, {}).update(experts)
    write_json(folder / DIGESTS_FILE, {key: [found[e] for e in range(len(found))] for key, found in digests.items()})
    files = {name: checksum for part in parts for name, checksum in part.checksums.items()}
    files[DIGESTS_FILE] = file_checksum(folder / DIGESTS_FILE)
    content = {"format_version": FORMAT_VERSION, **asdict(manifest), "files": files}
    write_json(folder / MANIFEST_FILE, content | {"checksum": _own_checksum(content)})


def read_digests(folder: Path) -> dict[str, list[int]]:
    return read_json(folder / DIGESTS_FILE)


def read_manifest(folder: Path) -> Manifest:
    """Also checks every file against its checksum."""
    content = read_json(folder / MANIFEST_FILE)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise PostrainError(f"{folder} has checkpoint format {version}; this postrain reads format {FORMAT_VERSION}.")
    advice = "Restore it, or move the checkpoint away to continue from the one before."
    if content.pop("checksum", None) != _own_checksum(content):
        raise PostrainError(f"{folder / MANIFEST_FILE} is damaged. {advice}")
    present = {path.name for path in folder.iterdir()}
    if missing := content["files"].keys() - present:
        raise PostrainError(f"{folder} lacks {some_of(missing)}. {advice}")
    if foreign := {name for name in present if name.endswith(".safetensors")} - content["files"].keys():
        raise PostrainError(f"{folder} holds {some_of(foreign)}, which is not part of this checkpoint. Move it away.")
    for name, checksum in content["files"].items():
        if file_checksum(folder / name) != checksum:
            raise PostrainError(f"{folder / name} is damaged: its checksum has changed. {advice}")
    return Manifest(Progress(**content["progress"]), content["base_fingerprint"], content["lora"])
