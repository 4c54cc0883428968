"""Reads a folder of safetensors files whose matrices may be NVFP4, in ModelOpt's or compressed-tensors' form.

What is quantized is decided from the tensors present, as the configs' ignore lists are often incomplete.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from postrain.errors import PostrainError
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import FORMATS, NVFP4, Entry
from postrain.nvfp4.weight_files import StoredTensors
from postrain.support.files import read_json

ALL = slice(None)
_MODELOPT_ALGOS = ("NVFP4", "W4A16_NVFP4")
# Calibration for quantized activations and KV caches. postrain keeps both in the model's type.
_UNUSED = ("input_scale", "input_global_scale", "k_scale", "v_scale", "q_scale", "k_bias", "v_bias")


def declared_quantization(folder: Path) -> dict[str, Any] | None:
    """Returns the checkpoint's quantization settings, if it has any, and refuses every scheme but plain NVFP4."""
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


class Checkpoint:
    """A folder's weights by name, each in its own format. A quantized one is `<module>.weight`, however it is stored.

    Opening reads only the headers, and the files are memory-mapped, so a read touches only its slice.
    """

    def __init__(self, folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        declared_quantization(folder)
        self.folder = folder
        self._stored = StoredTensors(folder, wanted)
        self.entries: dict[str, Entry] = {}
        unclaimed = [name for name in self._stored.names() if name.rpartition(".")[2] not in _UNUSED]
        for weight_format in FORMATS:
            self.entries |= {entry.name: entry for entry in weight_format.find(self._stored, unclaimed)}
            claimed = {part for entry in self.entries.values() for part in entry.parts}
            unclaimed = [name for name in unclaimed if name not in claimed]

    def global_scale(self, name: str) -> Tensor:
        """Returns an NVFP4 weight's global scale without reading the rest of it."""
        return NVFP4.global_scale(self._stored, self.entries[name])

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> Weight:
        """Returns a part of a weight, as a view of the mapped file. Copy it to keep it."""
        entry = self.entries[name]
        return entry.format.read(self._stored, entry, rows, columns)
