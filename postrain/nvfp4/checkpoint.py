"""Reads a folder of safetensors files whose matrices may be NVFP4, in ModelOpt's or compressed-tensors' form.

What is quantized is decided from the tensors present, as the configs' ignore lists are often incomplete.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from postrain.errors import PostrainError
from postrain.nvfp4.codec import BLOCK, Packed, Weight
from postrain.support.files import read_json
from postrain.support.tensor_files import FLOATS, open_safetensors

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ALL = slice(None)
_MODELOPT_ALGOS = ("NVFP4", "W4A16_NVFP4")
# The names of codes and global scale, and whether that scale divides.
_FORMS = (("weight", "weight_scale_2", False), ("weight_packed", "weight_global_scale", True))
# Calibration for quantized activations and KV caches. postrain keeps both in the model's type.
_UNUSED = ("input_scale", "input_global_scale", "k_scale", "v_scale", "q_scale", "k_bias", "v_bias")


@dataclass(frozen=True)
class Entry:
    """One weight. `parts` names its stored tensors: the values, or codes, block scales and global scale."""

    shape: tuple[int, ...]
    parts: tuple[str, ...]
    scale_divides: bool = False

    @property
    def packed(self) -> bool:
        return len(self.parts) > 1


def declared_quantization(folder: Path) -> dict[str, Any] | None:
    """The checkpoint's quantization settings, if it has any. Schemes other than plain NVFP4 are refused by name."""
    declared = read_json(folder / "config.json").get("quantization_config")
    if declared is None and (folder / "hf_quant_config.json").exists():
        declared = read_json(folder / "hf_quant_config.json")
    if declared is None:
        return None
    if not isinstance(declared, dict) or not isinstance(declared := declared.get("quantization", declared), dict):
        raise PostrainError(f"{folder}: the quantization settings must be a JSON object.")
    scheme = declared.get("quant_algo") or declared.get("format") or declared.get("quant_method")
    if declared.get("transform_config"):
        scheme = f"{scheme} with rotations (transform_config)"
    if scheme not in (*_MODELOPT_ALGOS, "nvfp4-pack-quantized"):
        raise PostrainError(
            f"{folder} is quantized as {scheme}, which postrain cannot read. Use a plain NVFP4 checkpoint, "
            "or make one from the bf16 model with `python -m postrain quantize`."
        )
    return declared


def weight_files(folder: Path, wanted: Callable[[str], bool]) -> list[Path]:
    """The files that hold a wanted tensor."""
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


class Checkpoint:
    """Weights by name, `<module>.weight` in both forms. Files are memory-mapped, so a read touches only its slice."""

    def __init__(self, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        declared_quantization(folder)
        self.folder = folder
        self._files: dict[str, Any] = {}
        for path in weight_files(folder, wanted):
            file = open_safetensors(path)
            self._files.update(dict.fromkeys(filter(wanted, file.keys()), file))
        self.entries = self._list_entries()

    def _header(self, name: str) -> tuple[str, tuple[int, ...]]:
        if name not in self._files:
            raise PostrainError(f"{self.folder} lacks the tensor {name}.")
        stored = self._files[name].get_slice(name)
        return stored.get_dtype(), tuple(stored.get_shape())

    def _list_entries(self) -> dict[str, Entry]:
        entries = {}
        for name in self._files:
            module, _, leaf = name.rpartition(".")
            for codes, global_scale, divides in _FORMS:
                if leaf == codes and self._header(name)[0] == "U8":
                    parts = (name, f"{module}.weight_scale", f"{module}.{global_scale}")
                    entries[f"{module}.weight"] = Entry(self._packed_shape(*parts), parts, divides)
        taken = {part for entry in entries.values() for part in entry.parts}
        for name in self._files:
            if name not in taken and name.rpartition(".")[2] not in _UNUSED:
                dtype, shape = self._header(name)
                if dtype not in FLOATS:
                    raise PostrainError(f"{self.folder}: {name} is {dtype}, neither NVFP4 nor a 16- or 32-bit float.")
                entries[name] = Entry(shape, (name,))
        return entries

    def _packed_shape(self, codes: str, block_scales: str, global_scale: str) -> tuple[int, ...]:
        stored = self._header(codes)[1]
        if len(stored) != 2 or self._header(global_scale)[1] not in ((), (1,)):
            raise PostrainError(f"{self.folder}: {codes} must be one NVFP4 matrix with one global scale.")
        height = stored[0]
        width = 2 * stored[1]
        if self._header(block_scales) != ("F8_E4M3", (height, width / BLOCK)):
            raise PostrainError(f"{self.folder}: {block_scales} must hold one E4M3 scale per {BLOCK} weights.")
        return height, width

    def _stored(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def global_scale(self, name: str) -> Tensor:
        """As a multiplier, whichever way it is stored."""
        entry = self.entries[name]
        scale = self._stored(entry.parts[2]).float().reshape(())
        scale = 1 / scale if entry.scale_divides else scale.clone()
        if not scale.isfinite():
            raise PostrainError(f"{self.folder}: {entry.parts[2]} gives a scale of {scale.item()}.")
        return scale

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A view of the mapped file. Copy it to keep it."""
        entry = self.entries[name]
        values = self._stored(entry.parts[0])
        if not entry.packed:
            return values[rows, columns] if values.ndim > 1 else values[rows]
        start, stop, _ = columns.indices(entry.shape[1])
        if start % BLOCK or stop % BLOCK:
            raise PostrainError(f"{name} cannot be split at inputs {start} to {stop}: NVFP4 blocks are {BLOCK} wide.")
        block_scales = self._stored(entry.parts[1])[rows, start // BLOCK : stop // BLOCK]
        global_scale = self.global_scale(name)
        if global_scale == 0:  # ModelOpt writes NaN block scales for an all-zero matrix
            block_scales = torch.ones(block_scales.shape).to(block_scales.dtype)
        elif (block_scales.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise PostrainError(f"{self.folder}: {entry.parts[1]} holds NaN.")
        return Packed(values[rows, start // 2 : stop // 2], block_scales, global_scale)
