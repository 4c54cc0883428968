"""A base model's weights under one set of names, checked against its architecture."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from postrain.errors import PostrainError, some_of
from postrain.models import read_architecture
from postrain.models.architecture import HEAD, Architecture
from postrain.nvfp4.checkpoint import ALL, Checkpoint
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import FP8, FormatLookup, WeightFormat
from postrain.nvfp4.weight_files import weight_files

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_LAYER = re.compile(r"(?:model\.|language_model\.)+layers\.(\d+)\.")
_REQUANTIZE = "Quantize the bf16 model with `python -m postrain quantize`."
_FINGERPRINT_TENSORS = 512


def _within(layers: int | None) -> Callable[[str], bool]:
    return lambda name: layers is None or not (layer := _LAYER.match(name)) or int(layer[1]) < layers


def needed_files(folder: Path, layers: int | None) -> list[Path]:
    """Returns the weight files of a model that ends after `layers`, or of the whole model."""
    return weight_files(folder, _within(layers))


def has_weights(folder: Path, layers: int | None) -> bool:
    return all(path.exists() for path in needed_files(folder, layers))


def require_usable_formats(
    folder: Path, architecture: Architecture, formats: FormatLookup, plain: Iterable[str], experts: int | None = None
) -> None:
    """Refuses formats that the engines cannot compute with.

    `plain` are the tensors to check beside the projections, and `experts` is how many of each layer to check.
    """
    never_quantized = [p.weight_name() for p in architecture.projections() if p.quantization == "refused"]
    if packed := [name for name in (*plain, *never_quantized) if name != HEAD and formats(name).quantized]:
        raise PostrainError(f"{folder}: {some_of(packed)} must not be quantized. {_REQUANTIZE}")
    # vLLM keeps the members of a fused group, and all routed experts of a layer, in one kind of storage.
    together: dict[str, set[WeightFormat[Any]]] = {}
    for siblings in architecture.siblings():
        names = [f"{module}.weight" for projection in siblings for module in projection.modules()[:experts]]
        routed = siblings[0].experts
        label = f"the experts of {siblings[0].parent.removesuffix('.experts')}" if routed else " and ".join(names)
        together.setdefault(label, set()).update(map(formats, names))
        if routed and FP8 in together[label]:
            raise PostrainError(f"{folder}: {label} are FP8, which postrain runs in other layers only. {_REQUANTIZE}")
    for label, found in together.items():
        if len(found) > 1:
            fault = "partly NVFP4 and partly FP8" if all(each.quantized for each in found) else "only partly quantized"
            raise PostrainError(f"{folder}: {label} are {fault}. {_REQUANTIZE}")


@dataclass(frozen=True)
class _Source:
    """Where a weight is stored. Some checkpoints stack all experts, gate above up, in one tensor."""

    stored: str
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0


class BaseWeights:
    """The frozen weights in a model's folder, under the names and shapes that its `Architecture` gives.

    Opening reads only the files' headers, and refuses a checkpoint that does not match its config. An expert's matrix
    is always named `...experts.N.gate_proj.weight`, also where the files stack all experts in one tensor.

        base = BaseWeights(folder)
        shard = base.read("model.layers.3.self_attn.o_proj.weight", columns=slice(0, 2048))  # [hidden, 2048]
    """

    def __init__(self, folder: Path, layers: int | None = None) -> None:
        self.folder = folder
        self.architecture = read_architecture(folder, layers)
        self.checkpoint = Checkpoint(folder, _within(layers), self._is_never_read)
        sources = self._list_sources()
        self.shapes = self.architecture.tensors()
        self._extra = {source.stored for name, source in sources.items() if name not in self.shapes}
        self.skipped = sorted({*self._extra, *self.checkpoint.skipped})
        self._sources = sources
        self._check_names_and_shapes()
        require_usable_formats(folder, self.architecture, self.weight_format, self.architecture.plain_tensors())

    def _list_sources(self) -> dict[str, _Source]:
        sources = {}
        for stored, entry in self.checkpoint.entries.items():
            name = self.architecture.naming.stored.ours(stored)
            for suffix, ours in self.architecture.stored_suffixes.items():
                if name.endswith(suffix):
                    name = name.removesuffix(suffix) + ours
            stacked = _STACKED.fullmatch(name)
            if not stacked or len(entry.shape) != 3:
                sources[name] = _Source(stored, entry.shape)
                continue
            leaves = ("gate_proj", "up_proj") if stacked[2] == "gate_up_proj" else ("down_proj",)
            experts = entry.shape[0]
            height = entry.shape[1] // len(leaves)
            width = entry.shape[2]
            for expert in range(experts):
                for i, leaf in enumerate(leaves):
                    sources[f"{stacked[1]}.{expert}.{leaf}.weight"] = _Source(
                        stored, (height, width), expert, i * height
                    )
        return sources

    def _is_never_read(self, stored: str) -> bool:
        """Accepts a vision tower, and the layers for multi-token prediction, which some models put after the last."""
        architecture = self.architecture
        return stored.startswith(("mtp.", *architecture.naming.vision)) or not _within(architecture.layers)(stored)

    def _check_names_and_shapes(self) -> None:
        stored_name = self.architecture.naming.stored.theirs
        if missing := self.shapes.keys() - self._sources.keys():
            raise PostrainError(f"{self.folder} lacks {some_of(map(stored_name, missing))}.")
        # Some checkpoints have indexers that no layer runs, or a head that is tied.
        if unknown := [name for name in self._extra if ".indexer." not in name and name != stored_name(HEAD)]:
            raise PostrainError(f"{self.folder} has tensors that its architecture does not: {some_of(unknown)}.")
        for name, shape in self.shapes.items():
            if self._sources[name].shape != shape:
                stored = list(self._sources[name].shape)
                raise PostrainError(f"{self.folder}: {name} has shape {stored}, but config.json implies {list(shape)}.")

    def global_scale(self, name: str) -> Tensor:
        """Returns an NVFP4 weight's global scale without reading the rest of it."""
        return self.checkpoint.global_scale(self._sources[name].stored)

    def weight_format(self, name: str) -> WeightFormat[Any]:
        return self.checkpoint.entries[self._sources[name].stored].format

    def is_packed(self, name: str) -> bool:
        """Returns whether a weight is quantized, in whichever format."""
        return self.weight_format(name).quantized

    @property
    def quantized(self) -> bool:
        return any(map(self.is_packed, self.shapes))

    def matrix_formats(self) -> dict[str, WeightFormat[Any]]:
        return {name: self.weight_format(name) for name, shape in self.shapes.items() if len(shape) == 2}

    def vision_weights(self) -> Iterator[tuple[str, Weight]]:
        """Yields the weights that a multimodal model has beside its text model, under their stored names."""
        if prefixes := self.architecture.naming.vision:
            checkpoint = Checkpoint(self.folder, lambda name: name.startswith(prefixes))
            yield from ((name, checkpoint.read(name)) for name in checkpoint.entries)

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Returns a part of a weight, as a view of the mapped file. Copy it to keep it."""
        source = self._sources[name]
        if source.expert is None:
            return self.checkpoint.read(source.stored, rows, columns)
        stack = self.checkpoint.read(source.stored)
        assert isinstance(stack, Tensor)
        return stack[source.expert, source.first_row : source.first_row + source.shape[0]][rows, columns]

    def read_plain(self, name: str, rows: slice = ALL) -> Tensor:
        weight = self.read(name, rows)
        assert isinstance(weight, Tensor), f"{name} is quantized"
        return weight

    def fingerprint(self) -> str:
        """Returns a hash that tells base models apart without reading them whole.

        It covers all names and shapes, and rows from across the model. It does not depend on how the files are
        sharded, or on where they lie. Checkpoints store it, so it must never change.
        """
        names = sorted(self.shapes)
        digest = hashlib.sha256(repr([(name, self.shapes[name], self.is_packed(name)) for name in names]).encode())
        for name in names[:: max(1, len(names) // _FINGERPRINT_TENSORS)]:
            values = self.weight_format(name).tensors(self.read(name, slice(0, 8)))[0]
            digest.update(values.contiguous().view(torch.uint8).numpy())
        return digest.hexdigest()
