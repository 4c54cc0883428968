"""A checkpoint's manifest: all of its state that is not a tensor, and the means to tell that it is whole."""

import errno
import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, some_of
from postrain.support.files import draft_of, read_json, write_json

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
    carried_prompts: tuple[int, ...] = ()  # the places before `prompts_used` whose groups are still to be trained on


@dataclass(frozen=True)
class Manifest:
    """What checkpoint.json says about a run: its progress, and the base, adapter settings and data that it had.

    A resume or a warm start compares those with its own.
    """

    progress: Progress
    base_fingerprint: str
    lora: dict[str, Any]
    # A checkpoint of format 1 may lack these.
    data_fingerprint: str | None = None
    base_constants: dict[str, float] = field(default_factory=dict)
    trained_prompts: str | None = field(default=None, repr=False)  # packed digests, those of a warm start included
    held_out_prompts: int = 0
    held_out_trained_on: int = 0
    teacher_fingerprint: str | None = None


class Damaged(PostrainError):
    """A checkpoint that is not what was saved."""


@dataclass(frozen=True)
class SaveRequest:
    """What a save writes, and the checkpoints that it removes once it has succeeded."""

    folder: Path
    manifest: Manifest
    adapter: Path
    obsolete: Sequence[Path] = ()


def remove_checkpoint(folder: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a half-deleted one is never taken for a checkpoint.

    What cannot be deleted now, such as a file that NFS holds open, goes on resume.
    """
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(draft_of(folder, "old")), ignore_errors=True)


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest, parts: Sequence[SavedPart]) -> None:
    """Writes digests.json and checkpoint.json, from the `parts` that all trainer ranks have written."""
    digests: dict[str, dict[int, int]] = {}
    for part in parts:
        for key, experts in part.digests.items():
            digests.setdefault(key, {}).update(experts)
    write_json(folder / DIGESTS_FILE, {key: [found[e] for e in range(len(found))] for key, found in digests.items()})
    files = {name: checksum for part in parts for name, checksum in part.checksums.items()}
    files[DIGESTS_FILE] = file_checksum(folder / DIGESTS_FILE)
    content = {"format_version": FORMAT_VERSION, **asdict(manifest), "files": files}
    if not manifest.progress.carried_prompts:
        del content["progress"]["carried_prompts"]
    write_json(folder / MANIFEST_FILE, content | {"checksum": _own_checksum(content)})


def read_digests(folder: Path) -> dict[str, list[int]]:
    """Returns, for each tensor's key, the digest of each matrix by global expert number."""
    return read_json(folder / DIGESTS_FILE)


def shard_metadata(offsets: Mapping[str, int]) -> dict[str, str]:
    """Returns safetensors metadata with each tensor's first expert, where torch.distributed.checkpoint reads it."""
    places = {key: {"saved_offsets": [offset, 0, 0]} for key, offset in offsets.items()}
    return {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}


def shard_offsets(metadata: Mapping[str, str]) -> dict[str, int]:
    """Returns each tensor's first expert, from what `shard_metadata` wrote."""
    return {key: place["saved_offsets"][0] for key, place in json.loads(metadata["DCP_SHARDING_INFO"]).items()}


def _read_content(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{folder} lacks {MANIFEST_FILE}.") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"{path} is damaged.")
    if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
        raise PostrainError(f"{folder} has checkpoint format {version}; this postrain reads format {FORMAT_VERSION}.")
    if content.pop("checksum", None) != _own_checksum(content):
        raise Damaged(f"{path} is damaged.")
    return content


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest, and checks every file against its checksum. Raises `Damaged` if one fails."""
    try:
        return _read_verified(folder)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        raise Damaged(f"{folder} cannot be read: {error.strerror}.") from None


def _read_verified(folder: Path) -> Manifest:
    content = _read_content(folder)
    present = {path.name for path in folder.iterdir()}
    if missing := content["files"].keys() - present:
        raise Damaged(f"{folder} lacks {some_of(missing)}.")
    if foreign := {name for name in present if name.endswith(".safetensors")} - content["files"].keys():
        raise PostrainError(f"{folder} holds {some_of(foreign)}, which is not part of this checkpoint. Move it away.")
    for name, checksum in content["files"].items():
        if file_checksum(folder / name) != checksum:
            raise Damaged(f"{folder / name} is damaged: its checksum has changed.")
    return _to_manifest(content)


def peek_manifest(folder: Path) -> Manifest:
    """Reads the manifest alone, for a use that needs none of the tensors."""
    return _to_manifest(_read_content(folder))


def _to_manifest(content: dict[str, Any]) -> Manifest:
    stored = {each.name: content[each.name] for each in fields(Manifest) if each.name in content}
    progress = stored.pop("progress")
    return Manifest(Progress(**progress | {"carried_prompts": tuple(progress.get("carried_prompts", ()))}), **stored)
