"""The safetensors files of a model's folder, as they are stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from postrain.errors import PostrainError
from postrain.support.files import read_json
from postrain.support.tensor_files import open_safetensors

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


def weight_files(folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
    """Returns the files that hold a wanted tensor, whether they exist yet or not."""
    if not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise PostrainError(f"{folder / INDEX_FILE} must have a weight_map from tensors to the names of files.")
    names = sorted({file for tensor, file in weight_map.items() if wanted(tensor)})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors") or not name.isprintable():
            raise PostrainError(f"{folder / INDEX_FILE} names {name}, which is not a safetensors file of that folder.")
    return [folder / name for name in names]


class StoredTensors:
    """The wanted tensors of all of a folder's files, by their stored names. The files are memory-mapped."""

    def __init__(self, folder: Path, wanted: Callable[[str], bool]) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        for path in weight_files(folder, wanted):
            file = open_safetensors(path)
            self._files.update(dict.fromkeys(filter(wanted, file.keys()), file))

    def names(self) -> list[str]:
        return list(self._files)

    def header(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Returns a tensor's type, as safetensors spells it, and its shape."""
        if name not in self._files:
            raise PostrainError(f"{self.folder} lacks the tensor {name}.")
        stored = self._files[name].get_slice(name)
        return stored.get_dtype(), tuple(stored.get_shape())

    def view(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)
