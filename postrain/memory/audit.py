"""Lists the tensor memory that a process holds, and finds weights that it holds twice."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from postrain.errors import PostrainError
from postrain.memory.copies import CopyFinder, is_wide_float
from postrain.memory.footprint import DECODE_BUFFER, PACKED, UNQUANTIZED
from postrain.memory.hardware import GB
from postrain.nvfp4.buffers import decode_buffers
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.formats import format_of

COPIES = "copies of weights"
OTHER = "other"
TOLERANCE = 0.05

Place = tuple[str, int]


@dataclass(frozen=True)
class Audit:
    """What one process holds: the bytes of each kind of state, and a line about each second copy of a weight."""

    bytes: dict[str, int]
    copies: list[str]

    @property
    def base_bytes(self) -> int:
        return sum(self.bytes.get(kind, 0) for kind in (PACKED, UNQUANTIZED, COPIES))

    def require_within(self, planned: int, process: str) -> None:
        """Raises if the base weights, copies included, take more than `TOLERANCE` above the `planned` bytes."""
        if self.base_bytes > planned * (1 + TOLERANCE):
            copies = "".join(f"\n  {copy}" for copy in self.copies[:3])
            raise PostrainError(
                f"{process} holds {self.base_bytes / GB:.4g} GB of base weights, {self.base_bytes / planned - 1:.0%} "
                f"above the planned {planned / GB:.4g} GB. {len(self.copies)} weights are held twice.{copies}\n"
                "memory.json has the details. To run all the same, set checks.audit=false."
            )


def _place(tensor: Tensor) -> Place:
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _live_tensors() -> dict[Place, Tensor]:
    """Gives each storage's largest tensor. A wrapper, such as Transformer Engine's, is found by those inside it."""
    frozen = gc.get_freeze_count()  # vLLM hides its long-lived objects from the collector
    gc.unfreeze()
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), Tensor)]
    if frozen:
        gc.freeze()
    plain = (t for t in tensors if type(t).__torch_dispatch__ is Tensor.__torch_dispatch__)
    stored = (t for t in plain if t.layout == torch.strided and not t.is_meta and t.numel())
    return {_place(t): t for t in sorted(stored, key=Tensor.numel)}


def audit(weights: Mapping[str, Weight], state: Mapping[str, Iterable[Tensor]]) -> Audit:
    """Sorts the live tensors by kind. `weights` are the base as the engine uses it, and `state` all else it knows."""
    unclaimed = _live_tensors()
    sizes = Counter[str]()

    def claim(kind: str, tensors: Iterable[Tensor]) -> None:
        found = (unclaimed.pop(_place(tensor), None) for tensor in tensors)
        sizes[kind] += sum(tensor.untyped_storage().nbytes() for tensor in found if tensor is not None)

    for weight in weights.values():
        # A GPU kernel's rearranged codes and scales arrive as tensors of their own, so the type decides.
        parts = format_of(weight).tensors(weight)
        claim(UNQUANTIZED if is_wide_float(parts[0]) else PACKED, parts)
    for kind, tensors in {**state, DECODE_BUFFER: decode_buffers()}.items():
        claim(kind, tensors)
    finder = CopyFinder(weights)
    copies = []
    for tensor in sorted(unclaimed.values(), key=lambda tensor: -tensor.untyped_storage().nbytes()):
        original = finder.original_of(tensor)
        claim(COPIES if original else OTHER, [tensor])
        if original:
            copies.append(f"{original}, as {tensor.dtype} {list(tensor.shape)} on {tensor.device}")
    return Audit(dict(sizes), copies)
