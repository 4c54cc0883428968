"""Writes a checkpoint while training goes on.

`torch.distributed.checkpoint.async_save` writes the same files, but builds each in memory first, which doubles the host
copy of the state. It also has no step for the checksums, the adapter and the renaming that make a checkpoint whole or
absent, so this thread and its process group would be needed all the same.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError

from postrain.errors import PostrainError
from postrain.store.checkpoints import SavedPart, SaveRequest, remove_checkpoint, write_manifest
from postrain.support.files import draft_of, publish
from postrain.trainer import checkpoint


class Saver:
    """Writes this rank's part of one checkpoint at a time, in a background thread.

    All ranks write into a draft folder. When each has succeeded, rank 0 adds the manifest and renames the draft, so a
    folder with a checkpoint's name is always complete.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._thread = ThreadPoolExecutor(1)
        self._group: Any = None  # its own, as the training's collectives run at the same time
        self._writing: Future[None] | None = None

    def begin(self, request: SaveRequest, state: checkpoint.State, write_adapter: Callable[[], None] | None) -> None:
        """Starts writing `state`, once the previous save has ended. Every rank must call it.

        `state` is a `checkpoint.snapshot`, and is emptied as soon as it is on disk. Rank 0 calls `write_adapter`.
        """
        self.finish(wait=True)
        self._group = self._group or dist.new_group(backend="gloo", timeout=self._timeout)
        self._writing = self._thread.submit(self._write, request, state, write_adapter)

    def finish(self, wait: bool) -> bool:
        """Returns whether no save is in progress, after waiting for it if `wait`. Raises what the save raised."""
        if self._writing and (wait or self._writing.done()):
            writing = self._writing
            self._writing = None
            writing.result()
        return self._writing is None

    def _write(self, request: SaveRequest, state: checkpoint.State, write_adapter: Callable[[], None] | None) -> None:
        draft = draft_of(request.folder, "ranks")
        own_part: SavedPart | str
        try:
            draft.mkdir(parents=True, exist_ok=True)
            own_part = checkpoint.write(draft, state)
            state.clear()
        except (OSError, SafetensorError) as error:
            own_part = str(error)
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, own_part, self._group)
        if dist.get_rank() > 0:
            return
        try:
            if faults := [part for part in parts if isinstance(part, str)]:
                raise PostrainError(faults[0])
            write_manifest(draft, request.manifest, parts)
            if write_adapter:  # before the checkpoint exists, so that a run that resumes finds everything written
                write_adapter()
            publish(draft, request.folder)
        except (OSError, PostrainError) as error:
            raise PostrainError(
                f"Could not save {request.folder}, and kept the checkpoints before it. {error}"
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for folder in request.obsolete:
            remove_checkpoint(folder)
