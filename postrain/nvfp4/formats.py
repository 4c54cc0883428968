"""The formats that a frozen weight can have: `NVFP4`, `FP8` and `PLAIN`, and `MARLIN` once vLLM has rearranged it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from postrain.errors import PostrainError
from postrain.nvfp4.codec import BLOCK, Fp8, Packed, Weight
from postrain.nvfp4.marlin import EngineWeight, MarlinPacked
from postrain.nvfp4.ops import dequantize
from postrain.nvfp4.weight_files import StoredTensors
from postrain.support.tensor_files import FLOATS


@dataclass(frozen=True)
class Entry:
    """Where a checkpoint has one weight. `parts` names its stored tensors, in the order of the format's `suffixes`."""

    name: str
    format: "WeightFormat[Any]"
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    scale_divides: bool = False


class MemoryFormat[W: EngineWeight](ABC):
    """How a frozen weight is held in memory and decoded. `W` is the type that holds one; see `format_of`."""

    holder: type[W]
    quantized: bool

    @abstractmethod
    def tensors(self, weight: W) -> tuple[Tensor, ...]:
        """Returns the tensors that a weight consists of. The first holds the values."""

    @abstractmethod
    def decode(self, weight: W, dtype: torch.dtype) -> Tensor:
        """Returns a weight's values as `[..., out, in]`. To multiply by them, `ops.linear` takes far less memory."""


class WeightFormat[W: Weight](MemoryFormat[W]):
    """How a frozen weight is stored, sliced, held in memory and decoded. `W` is the type that holds one.

    The checkpoint reader and writer, the trainer's layers, the planner and the audit ask this object. Get it by a
    weight's name from `BaseWeights.weight_format`, or by its value from `format_of`:

        weight = base.read(name)
        matrix = format_of(weight).decode(weight, torch.float32)  # [out, in]

    To add a format, subclass this, list it in `FORMATS`, and add the type that holds it to `codec.Weight`.
    `ops.products` names the module that multiplies by it, and `sampler/quantized_linear.py` has vLLM's side. The
    scheme's name in config.json is read by `declared.py` and written by `modelopt.py`.
    The audit finds vLLM's weights in `sampler/weights.py`, and recognizes copies by `memory/encodings.py`.
    """

    # A weight consists of one tensor for each suffix. ModelOpt and vLLM append these to the weight's name.
    suffixes: tuple[str, ...]

    @abstractmethod
    def find(self, stored: StoredTensors, names: list[str]) -> Iterator[Entry]:
        """Yields the weights of this format among `names`, from the files' headers. It refuses malformed ones."""

    @abstractmethod
    def read(self, stored: StoredTensors, entry: Entry, rows: slice, columns: slice) -> W:
        """Returns one rank's shard of a weight, as a view of the mapped file."""

    @abstractmethod
    def nbytes(self, height: int, width: int, value_bytes: int) -> int:
        """Returns the memory that such a matrix takes, in a model whose `model.dtype` has `value_bytes`."""

    @abstractmethod
    def empty(self, count: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> W:
        """Allocates a stack of `count` matrices, for a model whose type is `dtype`."""

    @abstractmethod
    def copy_into(self, stack: W, index: int, rows: slice, matrix: W) -> None:
        """Copies `matrix` into these rows of the stack's matrix number `index`."""

    @abstractmethod
    def from_tensors(self, *tensors: Tensor) -> W:
        """Puts together what `tensors` took apart, without copying."""


class Nvfp4Format(WeightFormat[Packed]):
    """4-bit codes with two levels of scales (see `codec.py`), in ModelOpt's or compressed-tensors' form."""

    holder = Packed
    quantized = True
    suffixes = ("", "_scale", "_scale_2")
    # For each publisher, the names of codes and global scale, and whether that scale divides.
    _FORMS = (("weight", "weight_scale_2", False), ("weight_packed", "weight_global_scale", True))

    def find(self, stored: StoredTensors, names: list[str]) -> Iterator[Entry]:
        for name in names:
            module, _, leaf = name.rpartition(".")
            for codes, global_scale, divides in self._FORMS:
                if leaf == codes and stored.header(name)[0] == "U8":
                    parts = (name, f"{module}.weight_scale", f"{module}.{global_scale}")
                    yield Entry(f"{module}.weight", self, self._checked_shape(stored, *parts), parts, divides)

    def _checked_shape(self, stored: StoredTensors, codes: str, block_scales: str, scale: str) -> tuple[int, int]:
        codes_shape = stored.header(codes)[1]
        if len(codes_shape) != 2 or stored.header(scale)[1] not in ((), (1,)):
            raise PostrainError(f"{stored.folder}: {codes} must be one NVFP4 matrix with one global scale.")
        height = codes_shape[0]
        width = 2 * codes_shape[1]
        if stored.header(block_scales) != ("F8_E4M3", (height, width / BLOCK)):
            raise PostrainError(f"{stored.folder}: {block_scales} must hold one E4M3 scale per {BLOCK} weights.")
        return height, width

    def global_scale(self, stored: StoredTensors, entry: Entry) -> Tensor:
        """Returns a weight's global scale as a multiplier, whichever way it is stored."""
        scale = stored.view(entry.parts[2]).float().reshape(())
        scale = 1 / scale if entry.scale_divides else scale.clone()
        if not scale.isfinite():
            raise PostrainError(f"{stored.folder}: {entry.parts[2]} gives a scale of {scale.item()}.")
        return scale

    def read(self, stored: StoredTensors, entry: Entry, rows: slice, columns: slice) -> Packed:
        start, stop, _ = columns.indices(entry.shape[1])
        if start % BLOCK or stop % BLOCK:
            raise PostrainError(
                f"{entry.name} cannot be split at inputs {start} to {stop}: NVFP4 blocks are {BLOCK} wide."
            )
        block_scales = stored.view(entry.parts[1])[rows, start // BLOCK : stop // BLOCK]
        global_scale = self.global_scale(stored, entry)
        if global_scale == 0:  # ModelOpt writes NaN block scales for an all-zero matrix
            block_scales = torch.ones(block_scales.shape).to(block_scales.dtype)
        elif (block_scales.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise PostrainError(f"{stored.folder}: {entry.parts[1]} holds NaN.")
        return Packed(stored.view(entry.parts[0])[rows, start // 2 : stop // 2], block_scales, global_scale)

    def nbytes(self, height: int, width: int, value_bytes: int) -> int:
        return height * (width // 2 + width // BLOCK)

    def empty(self, count: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Packed:
        return Packed(
            torch.empty(count, height, width // 2, dtype=torch.uint8, device=device),
            torch.empty(count, height, width // BLOCK, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(count, dtype=torch.float32, device=device),
        )

    def copy_into(self, stack: Packed, index: int, rows: slice, matrix: Packed) -> None:
        stack.codes[index, rows] = matrix.codes
        stack.block_scales[index, rows] = matrix.block_scales
        stack.global_scale[index] = matrix.global_scale  # siblings share it; see `models/sibling_scales.py`

    def tensors(self, weight: Packed) -> tuple[Tensor, ...]:
        return weight.codes, weight.block_scales, weight.global_scale

    def from_tensors(self, *tensors: Tensor) -> Packed:
        return Packed(*tensors)

    def decode(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return dequantize(weight, dtype)


class Fp8Format(WeightFormat[Fp8]):
    """E4M3 values with one scale for the matrix or one for each row. In memory, each row has its own."""

    holder = Fp8
    quantized = True
    suffixes = ("", "_scale")

    def find(self, stored: StoredTensors, names: list[str]) -> Iterator[Entry]:
        present = set(names)
        for name in (name for name in names if name.endswith(".weight")):
            dtype, shape = stored.header(name)
            if dtype != "F8_E4M3":
                continue
            scale = f"{name}_scale"
            allowed = ((), (1,), (1, 1), shape[:1], (*shape[:1], 1))
            if len(shape) != 2 or scale not in present or stored.header(scale)[1] not in allowed:
                raise PostrainError(
                    f"{stored.folder}: {name} is FP8, but has no weight_scale for the whole matrix or for each row. "
                    "postrain cannot read FP8 with scales for blocks."
                )
            yield Entry(name, self, shape, (name, scale))

    def read(self, stored: StoredTensors, entry: Entry, rows: slice, columns: slice) -> Fp8:
        scales = stored.view(entry.parts[1]).float().flatten()
        if not scales.isfinite().all():
            raise PostrainError(f"{stored.folder}: {entry.parts[1]} holds NaN or infinity.")
        return Fp8(stored.view(entry.parts[0])[rows, columns], scales.expand(entry.shape[0])[rows].contiguous())

    def nbytes(self, height: int, width: int, value_bytes: int) -> int:
        return height * (width + 4)

    def empty(self, count: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Fp8:
        return Fp8(
            torch.empty(count, height, width, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(count, height, dtype=torch.float32, device=device),
        )

    def copy_into(self, stack: Fp8, index: int, rows: slice, matrix: Fp8) -> None:
        stack.values[index, rows] = matrix.values
        stack.row_scales[index, rows] = matrix.row_scales

    def tensors(self, weight: Fp8) -> tuple[Tensor, ...]:
        return weight.values, weight.row_scales

    def from_tensors(self, *tensors: Tensor) -> Fp8:
        return Fp8(*tensors)

    def decode(self, weight: Fp8, dtype: torch.dtype) -> Tensor:
        return weight.values.float().mul_(weight.row_scales[..., None]).to(dtype)


class PlainFormat(WeightFormat[Tensor]):
    """16- or 32-bit floats, which an engine holds in `model.dtype`."""

    holder = Tensor
    quantized = False
    suffixes = ("",)

    def find(self, stored: StoredTensors, names: list[str]) -> Iterator[Entry]:
        for name in names:
            dtype, shape = stored.header(name)
            if dtype not in FLOATS:
                raise PostrainError(
                    f"{stored.folder}: {name} is {dtype}, neither NVFP4, FP8 nor a 16- or 32-bit float."
                )
            yield Entry(name, self, shape, (name,))

    def read(self, stored: StoredTensors, entry: Entry, rows: slice, columns: slice) -> Tensor:
        values = stored.view(entry.parts[0])
        return values[rows, columns] if values.ndim > 1 else values[rows]

    def nbytes(self, height: int, width: int, value_bytes: int) -> int:
        return height * width * value_bytes

    def empty(self, count: int, height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(count, height, width, dtype=dtype, device=device)

    def copy_into(self, stack: Tensor, index: int, rows: slice, matrix: Tensor) -> None:
        stack[index, rows] = matrix

    def tensors(self, weight: Tensor) -> tuple[Tensor, ...]:
        return (weight,)

    def from_tensors(self, *tensors: Tensor) -> Tensor:
        return tensors[0]

    def decode(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype)


class MarlinFormat(MemoryFormat[MarlinPacked]):
    """NVFP4 experts in vLLM's tensors (see `marlin.py`). No checkpoint has this format, and only vLLM writes it."""

    holder = MarlinPacked
    quantized = True

    def tensors(self, weight: MarlinPacked) -> tuple[Tensor, ...]:
        """Returns vLLM's three tensors, and then those of the blocks that it zeroed, if there are any."""
        kept = (weight.zeroed.positions, weight.zeroed.values) if weight.zeroed else ()
        return weight.words, weight.scales, weight.global_scale, *kept

    def decode(self, weight: MarlinPacked, dtype: torch.dtype) -> Tensor:
        return torch.stack([weight.decode_expert(expert).to(dtype) for expert in range(weight.shape[0])])


MARLIN = MarlinFormat()
NVFP4 = Nvfp4Format()
FP8 = Fp8Format()
PLAIN = PlainFormat()
# In the order in which they claim a checkpoint's tensors. PLAIN takes all that are left, so it comes last.
FORMATS: tuple[WeightFormat[Any], ...] = (NVFP4, FP8, PLAIN)

# Gives the format of a model's weight by the weight's name.
FormatLookup = Callable[[str], WeightFormat[Any]]


@overload
def format_of(weight: Weight) -> WeightFormat[Any]: ...
@overload
def format_of(weight: MarlinPacked) -> MemoryFormat[Any]: ...
def format_of(weight: EngineWeight) -> MemoryFormat[Any]:
    formats: tuple[MemoryFormat[Any], ...] = (*FORMATS, MARLIN)
    return next(each for each in formats if isinstance(weight, each.holder))
