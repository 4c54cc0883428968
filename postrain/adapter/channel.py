"""Carries shards of the adapter from trainer ranks to sampler ranks, device to device.

NCCL admits one process per GPU. So the channel's members are all sampler ranks, and the trainer ranks that have a GPU
to themselves. Any other trainer rank lends its shard, by CUDA IPC, to the sampler rank beside it, which sends it on.
On a CPU, gloo takes NCCL's place and a copy that of IPC.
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
class Membership:
    """One process's place in the channel's process group."""

    rendezvous: str
    rank: int  # its own, or with `via_ipc` that of the sampler rank on its device
    world_size: int
    via_ipc: bool  # it is no member, and hands its shard to `rank`
    timeout_s: float


@dataclass(frozen=True)
class ShardHeader:
    """Announces a shard that `src_rank` will broadcast."""

    shapes: dict[str, torch.Size]
    expert_offset: int
    src_rank: int
    ipc_handle: tuple[Any, Any] | None  # a function and its arguments, which give `src_rank` the values


def _copy(values: Tensor) -> Tensor:
    return values.clone()


class Channel:
    """One process's end. Each trainer rank calls `post`, and then every process calls `exchange` with all headers."""

    def __init__(self, device: torch.device, dtype: torch.dtype, membership: Membership) -> None:
        self._device = device
        self._dtype = dtype
        self._rank = membership.rank
        self._via_ipc = membership.via_ipc
        self._outgoing: Tensor | None = None
        if not self._via_ipc:
            timeout = timedelta(seconds=membership.timeout_s)
            world_size = membership.world_size
            store, _, _ = next(dist.rendezvous(membership.rendezvous, self._rank, world_size, timeout=timeout))
            backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            self._group = backend(store, self._rank, world_size, timeout)

    def abort(self) -> None:
        """Leaves the group at once. NCCL's orderly end would wait for members that are gone."""
        if not self._via_ipc:
            self._group.abort()

    def post(self, shard: Shard) -> ShardHeader:
        """Copies a trainer rank's shard into one flat buffer, ready to be broadcast."""
        shapes = {name: tensor.shape for name, tensor in shard.tensors.items()}
        values = self._empty(shapes)
        ipc_handle = None
        for name, view in _views(values, shapes).items():
            view.copy_(shard.tensors[name])
        if not self._via_ipc:
            self._outgoing = values
        elif len(values):
            ipc_handle = reduce_tensor(values) if values.is_cuda else (_copy, (values,))
        return ShardHeader(shapes, shard.expert_offset, self._rank, ipc_handle)

    def exchange(self, headers: Iterable[ShardHeader]) -> list[Shard]:
        """Takes part in the broadcast of every trainer rank's shard, and returns them."""
        shards = []
        for header in headers:
            if header.shapes and not self._via_ipc:
                if header.src_rank != self._rank:
                    values = self._empty(header.shapes)
                elif header.ipc_handle:
                    rebuild, arguments = header.ipc_handle
                    values = rebuild(*arguments)
                else:
                    values = self._outgoing
                self._group.broadcast(values, header.src_rank).wait()
                shards.append(Shard(_views(values, header.shapes), header.expert_offset))
        self._outgoing = None
        return shards

    def _empty(self, shapes: dict[str, torch.Size]) -> Any:
        return torch.empty(sum(map(math.prod, shapes.values())), dtype=self._dtype, device=self._device)


def _views(values: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    pieces = values.split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
