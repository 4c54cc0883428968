"""Carries shards of the adapter from trainer ranks to sampler ranks, device to device.

NCCL admits one process per GPU. So the channel's members are all sampler ranks, and the trainer ranks that have a GPU
to themselves. Any other trainer rank lends its shard, by CUDA IPC, to the sampler rank beside it, which sends it on.
On a CPU, gloo takes NCCL's place and the loan is a copy.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from postrain.adapter.spec import Shard


@dataclass(frozen=True)
class ShardHeader:
    """Announces a shard that the member `carrier` will broadcast."""

    shapes: dict[str, torch.Size]
    expert_offset: int
    carrier: int
    loan: tuple[Any, Any] | None  # a function and its arguments, which give the carrier the values


def _copy(values: Tensor) -> Tensor:
    return values.clone()


class Channel:
    """One process's end. `member` is its own number, or with `lends` that of the sampler rank on its device."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        rendezvous: str,
        member: int,
        size: int,
        lends: bool,
        wait: float,
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._member = member
        self._lends = lends
        self._outgoing: Tensor | None = None
        if not lends:
            timeout = timedelta(seconds=wait)
            store, _, _ = next(dist.rendezvous(rendezvous, member, size, timeout=timeout))
            backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            self._group = backend(store, member, size, timeout)

    def abort(self) -> None:
        """NCCL's orderly end would wait for members that are gone."""
        if not self._lends:
            self._group.abort()

    def post(self, shard: Shard) -> ShardHeader:
        shapes = {name: tensor.shape for name, tensor in shard.tensors.items()}
        values = self._empty(shapes)
        loan = None
        for name, view in _views(values, shapes).items():
            view.copy_(shard.tensors[name])
        if not self._lends:
            self._outgoing = values
        elif len(values):
            loan = reduce_tensor(values) if values.is_cuda else (_copy, (values,))
        return ShardHeader(shapes, shard.expert_offset, self._member, loan)

    def exchange(self, parcels: Iterable[ShardHeader]) -> list[Shard]:
        """Every member calls this with the parcels of all trainer ranks."""
        shards = []
        for parcel in parcels:
            if parcel.shapes and not self._lends:
                if parcel.carrier != self._member:
                    values = self._empty(parcel.shapes)
                else:
                    values = parcel.loan[0](*parcel.loan[1]) if parcel.loan else self._outgoing
                self._group.broadcast(values, parcel.carrier).wait()
                shards.append(Shard(_views(values, parcel.shapes), parcel.expert_offset))
        self._outgoing = None
        return shards

    def _empty(self, shapes: dict[str, torch.Size]) -> Any:
        return torch.empty(sum(map(math.prod, shapes.values())), dtype=self._dtype, device=self._device)


def _views(values: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = values.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
