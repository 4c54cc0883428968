"""Finds the checkpoint that a run goes on from, and says what has changed since."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from postrain.config import Config, changed, flattened, listed
from postrain.errors import PostrainError
from postrain.monitor.console import say
from postrain.store.checkpoints import Damaged, Manifest, peek_manifest, read_manifest
from postrain.store.run_folder import RunFolder, run_and_checkpoint
from postrain.support.files import read_yaml
from postrain.support.redaction import redacted
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.identity import unpacked
from postrain.tasks.data.prompts import Prompts

_ABSENT = object()
_DATA_KEYS = ("train", "weights", "subset", "train_split", "generator", "generator_size")
_DRAW_KEYS = ("run.seed", "eval.size", "data.eval_split", "rollout.max_prompt_tokens")
Changes = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Origin:
    """A checkpoint or adapter that a run starts from."""

    folder: Path
    manifest: Manifest | None


def newest_whole(folder: RunFolder) -> Origin | None:
    """Returns the run's newest checkpoint that is not damaged, or None if it has no checkpoint at all."""
    faults: list[Damaged] = []
    for step, path in reversed(folder.checkpoints().items()):
        try:
            manifest = read_manifest(path)
        except Damaged as fault:
            faults.append(fault)
            continue
        if manifest.progress.step != step:
            raise PostrainError(f"{path} holds step {manifest.progress.step}. Give it its own name, or move it away.")
        for each in faults:
            say(f"Warning: {each}\nFalling back to {path.name}. The steps after it are lost, and will run again.")
        return Origin(path, manifest)
    if faults:
        raise PostrainError(f"{faults[0]}\nNo checkpoint before it is whole. Restore it, or choose another run.dir.")
    return None


def _at(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part, _ABSENT) if isinstance(values, dict) else _ABSENT
    return values


def changes_since(folder: RunFolder, config: Config) -> Changes:
    """Returns the old and new value of each setting that has changed. One that the run's release lacked has not."""
    before = read_yaml(folder.config) if folder.config.exists() else {}
    now = redacted(asdict(config))
    pairs = {key: (_at(before, key), _at(now, key)) for key in flattened(config) if key != "run.dir"}
    return {key: (old, new) for key, (old, new) in pairs.items() if old is not _ABSENT and old != new}


def show_changes(changes: Changes, config: Config) -> None:
    if changes:
        say("Changed since the run last started:")
    for key, pair in changes.items():
        say(f"  {key}: " + " -> ".join(json.dumps(value, ensure_ascii=False, default=str) for value in pair))
    settings = flattened(config)
    decaying = [key.removesuffix(".decay") for key in settings if key.endswith(".decay") and settings[key] != "none"]
    for name in decaying:
        if "run.steps" in changes and settings[f"{name}.end"] is None:
            say(f"Warning: {name} ends at run.steps, and so jumps. {name}.end={changes['run.steps'][0]} keeps it.")


def require_same_data(origin: Origin, fingerprint: str, changes: Changes) -> None:
    """Raises if the settings now name other data, in which the run's position means nothing.

    A file may move, though, and a bad row may be mended, which only gives a warning.
    """
    if origin.manifest is None or origin.manifest.data_fingerprint in (None, fingerprint):
        return
    if keys := [key for key in changes if key.removeprefix("data.") in _DATA_KEYS]:
        raise PostrainError(
            f"With another {keys[0]}, the run cannot go on from its position in the data. Restore it, or start a new "
            f"run.dir with lora.init_from={origin.folder}"
        )
    say(f"Warning: the training data has changed since {origin.folder.name}. Some prompts may repeat or be skipped.")


def checkpoint_of(origin: Origin) -> Origin | None:
    """Returns the origin if it is a checkpoint, and for a run's own adapter folder the checkpoint saved with it."""
    if origin.manifest:
        return origin
    run = RunFolder(origin.folder.parent)
    with suppress(PostrainError):
        if origin.folder == run.adapter:
            _, folder = run_and_checkpoint(run.path)
            return Origin(folder, peek_manifest(folder))
    return None


def trained_prompts(checkpoint: Origin, config: Config, tokenizer: Tokenizer) -> set[bytes] | None:
    """Returns the digests of the prompts that a checkpoint was trained on, or None if they cannot be known.

    Those of a checkpoint that lists none are drawn again, provided that `config` has the same training data.
    """
    manifest = checkpoint.manifest
    assert manifest is not None
    if manifest.trained_prompts is not None:
        return unpacked(manifest.trained_prompts)
    with suppress(PostrainError):
        run, _ = run_and_checkpoint(checkpoint.folder)
        prompts = Prompts(_as_it_drew(run, config), tokenizer)
        if prompts.fingerprint() == manifest.data_fingerprint:
            return prompts.digests_replayed(manifest.progress.prompts_used)
    return None


def _as_it_drew(run: RunFolder, config: Config) -> Config:
    """Gives `config` the run's settings for the order and choice of prompts. The data may have moved since."""
    before = {key: old for key, (old, _) in changes_since(run, config).items()}
    moved = dict(zip(listed(before.get("data.train")), listed(config.data.train), strict=False))
    held_out = [moved.get(name, name) for name in listed(before.get("data.eval", config.data.eval))]
    settings = {key: before[key] for key in _DRAW_KEYS if key in before} | {"data.eval": held_out}
    if held_out and not set(held_out) & set(listed(config.data.train)):
        settings["eval.size"] = 0  # those sources left nothing out, and may be gone
    return changed(config, settings)
