"""The adapter in a checkpoint, read a factor at a time and without a trainer."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from postrain.adapter.spec import AdapterSpec
from postrain.models.projection import Projection
from postrain.store.checkpoints import shard_offsets
from postrain.support.tensor_files import open_safetensors


class StoredAdapter:
    """Reads the adapter from a checkpoint's shards, whose checksums the caller has checked.

    Values are rounded to `dtype`, as the engines used them.
    """

    def __init__(self, folder: Path, spec: AdapterSpec, dtype: torch.dtype) -> None:
        self.folder = folder
        self.spec = spec
        self.dtype = dtype
        self._pieces: dict[str, dict[int, Any]] = {}  # the open file of each, by its offset
        for file in map(open_safetensors, folder.glob("*.safetensors")):
            for key, offset in shard_offsets(file.metadata()).items():
                self._pieces.setdefault(key, {})[offset] = file

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredAdapter, (self.folder, self.spec, self.dtype)

    def has(self, name: str) -> bool:
        return f"adapter/{name}" in self._pieces

    def read(self, name: str) -> Tensor:
        key = f"adapter/{name}"
        value = torch.cat([file.get_tensor(key) for _, file in sorted(self._pieces[key].items())])
        return value.to(self.dtype).view(self.spec.factors[name].shape)

    def factors(self, projection: Projection) -> tuple[Tensor, Tensor] | None:
        """Returns A `[experts, rank, in]` and B `[experts, out, rank]`, with a shared one repeated for each expert."""
        if f"{projection.name}.lora_A" not in self.spec.factors:
            return None
        a, b = (self.read(f"{projection.name}.lora_{side}").expand(projection.experts or 1, -1, -1) for side in "AB")
        return a, b
