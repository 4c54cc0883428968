"""Reads a folder of safetensors files whose matrices may be NVFP4 or FP8, in ModelOpt's or compressed-tensors' form.

What is quantized is decided from the tensors present, as the configs' ignore lists are often incomplete.
"""

from collections.abc import Callable
from itertools import filterfalse
from pathlib import Path

from torch import Tensor

from postrain.nvfp4.codec import Weight
from postrain.nvfp4.declared import declared_quantization
from postrain.nvfp4.formats import FORMATS, NVFP4, Entry
from postrain.nvfp4.weight_files import StoredTensors

ALL = slice(None)
# Calibration for quantized activations and KV caches. postrain keeps both in the model's type.
_CALIBRATION = ("input_scale", "input_global_scale", "k_scale", "v_scale", "q_scale", "k_bias", "v_bias")
_UNUSED = (*_CALIBRATION, "inv_freq")  # RoPE's frequencies follow from the config


class Checkpoint:
    """A folder's weights by name, each in its own format. A quantized one is `<module>.weight`, however it is stored.

    Opening reads only the headers, and the files are memory-mapped, so a read touches only its slice.
    Only files with a `wanted` tensor are opened. Tensors that are `unused` may be in any format; `skipped` lists them.
    """

    def __init__(
        self,
        folder: Path,
        wanted: Callable[[str], bool] = lambda name: True,
        unused: Callable[[str], bool] = lambda name: False,
    ) -> None:
        declared_quantization(folder)
        self.folder = folder
        self._stored = StoredTensors(folder, wanted)
        self.entries: dict[str, Entry] = {}
        unclaimed = [name for name in self._stored.names() if name.rpartition(".")[2] not in _UNUSED]
        self.skipped = list(filter(unused, unclaimed))
        unclaimed = list(filterfalse(unused, unclaimed))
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
