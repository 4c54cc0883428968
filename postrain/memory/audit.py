"""Lists the tensor memory that a process holds, and finds weights that it holds twice."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from postrain.errors import PostrainError, some_of
from postrain.memory.copies import CopyFinder, is_wide_float
from postrain.memory.footprint import DECODE_BUFFER, PACKED, UNQUANTIZED
from postrain.memory.hardware import GB
from postrain.memory.ipc import shared_memory_id
from postrain.nvfp4.buffers import decode_buffers
from postrain.nvfp4.formats import format_of
from postrain.nvfp4.marlin import EngineWeight, MarlinPacked

COPIES = "copies of weights"
OTHER = "other"
SHARED = "shared with the sampler"
KEPT = "blocks that Marlin zeroes"  # not in the plan, as only the weights say how many there are
TOLERANCE = 0.05

Place = tuple[str, int]


@dataclass(frozen=True)
class Audit:
    """What one process holds: the bytes of each kind of state, and a line about each second copy of a weight.

    Experts that both engines use count toward the sampler's base. The trainer lists them under `SHARED`, apart from
    its own. The last two fields say where they lie, by `ipc.shared_memory_id`.
    """

    bytes: dict[str, int]
    copies: list[str]
    mapped: dict[str, set[str | None]] = field(default_factory=dict)  # by weight; None is this process's own memory
    exported: set[str] = field(default_factory=set)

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

    def require_mapped_from(self, owner: "Audit", process: str, owner_process: str) -> None:
        """Raises unless all that this process should map lies in memory that `owner` computes with now."""
        if apart := [name for name, memory in self.mapped.items() if not memory <= owner.exported]:
            raise PostrainError(
                f"{process} and {owner_process} should hold one copy of {some_of(apart)}, but each has its own. "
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


def audit(
    weights: Mapping[str, EngineWeight],
    state: Mapping[str, Iterable[Tensor]],
    mapped: Mapping[str, Sequence[Tensor]] | None = None,
) -> Audit:
    """Sorts the live tensors by kind.

    `weights` are the base as the engine uses it, and `state` all else it knows. `mapped` has those tensors of each
    weight that should be another process's.
    """
    mapped = mapped or {}
    exported: set[str] = set()
    unclaimed = _live_tensors()
    sizes = Counter[str]()

    def claim(kind: str, tensors: Iterable[Tensor]) -> None:
        found = (unclaimed.pop(_place(tensor), None) for tensor in tensors)
        sizes[kind] += sum(tensor.untyped_storage().nbytes() for tensor in found if tensor is not None)

    for tensors in mapped.values():
        claim(SHARED, filter(shared_memory_id, tensors))
    for weight in weights.values():
        if isinstance(weight, MarlinPacked) and weight.zeroed:
            claim(KEPT, [weight.zeroed.positions, weight.zeroed.values])
        # A GPU kernel's rearranged codes and scales arrive as tensors of their own, so the type decides.
        parts = format_of(weight).tensors(weight)
        claim(UNQUANTIZED if is_wide_float(parts[0]) else PACKED, parts)
        exported.update(filter(None, map(shared_memory_id, parts)))
    for kind, known in {**state, DECODE_BUFFER: decode_buffers()}.items():
        claim(kind, known)
    finder = CopyFinder(weights)
    copies = []
    for tensor in sorted(unclaimed.values(), key=lambda tensor: -tensor.untyped_storage().nbytes()):
        original = finder.original_of(tensor)
        claim(COPIES if original else OTHER, [tensor])
        if original:
            copies.append(f"{original}, as {tensor.dtype} {list(tensor.shape)} on {tensor.device}")
    memory = {name: set(map(shared_memory_id, tensors)) for name, tensors in mapped.items()}
    return Audit(dict(sizes), copies, memory, exported)
