"""Writes a checkpoint while training goes on."""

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
    """One for each rank. Once all have written their parts, the first gives the checkpoint its name."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout = timedelta(seconds=timeout_s)
        self._thread = ThreadPoolExecutor(1)
        self._group: Any = None  # its own, as the training's collectives run at the same time
        self._writing: Future[None] | None = None

    def begin(self, order: SaveRequest, state: checkpoint.State, write_adapter: Callable[[], None] | None) -> None:
        self.finish(wait=True)
        self._group = self._group or dist.new_group(backend="gloo", timeout=self._timeout)
        self._writing = self._thread.submit(self._write, order, state, write_adapter)

    def finish(self, wait: bool) -> bool:
        """Whether nothing is being written. Raises what the writing raised."""
        if self._writing and (wait or self._writing.done()):
            writing = self._writing
            self._writing = None
            writing.result()
        return self._writing is None

    def _write(self, order: SaveRequest, state: checkpoint.State, write_adapter: Callable[[], None] | None) -> None:
        draft = draft_of(order.folder, "ranks")
        mine: SavedPart | str
        try:
            draft.mkdir(parents=True, exist_ok=True)
            mine = checkpoint.write(draft, state)
            state.clear()
        except (OSError, SafetensorError) as error:
            mine = str(error)
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, mine, self._group)
        if dist.get_rank() > 0:
            return
        try:
            if faults := [part for part in parts if isinstance(part, str)]:
                raise PostrainError(faults[0])
            write_manifest(draft, order.manifest, parts)
            if write_adapter:  # before the checkpoint exists, so that a run that resumes finds everything written
                write_adapter()
            publish(draft, order.folder)
        except (OSError, PostrainError) as error:
            raise PostrainError(f"Could not save {order.folder}, and kept the checkpoints before it. {error}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for folder in order.obsolete:
            remove_checkpoint(folder)
