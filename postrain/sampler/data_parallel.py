"""What the data-parallel ranks of a replica must agree on, because their experts serve each other's tokens."""

from typing import Any

import torch
import torch.distributed as dist

from postrain.samples import Request


class DataParallelRanks:
    """The ranks of a replica that sample different requests, as one of them sees them.

    Every forward pass is a collective of all of them, which a rank without work joins with vLLM's dummy batch. So a
    rank never decides alone whether to take another step:

        while ranks.any(has_work()):
            engine.step()

    `group` is vLLM's data-parallel group. With `rollout.dp=1` it has one member, and nothing is sent.
    """

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank_in_group
        self.size: int = group.world_size
        self._host_group = group.cpu_group  # a collective on the GPU would wait for the batch that runs ahead

    def is_mine(self, request: Request) -> bool:
        """Says whether this rank samples the request."""
        return request.group % self.size == self.rank

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is set on any rank. All must call it."""
        if self.size == 1:
            return flag
        flags = torch.tensor([int(flag)])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._host_group)
        return bool(flags)

    def merged[Value](self, own: dict[int, Value]) -> dict[int, Value]:
        """Returns the entries of all ranks' dictionaries. All must call it."""
        if self.size == 1:
            return own
        parts: list[dict[int, Value]] = [{}] * self.size
        dist.all_gather_object(parts, own, self._host_group)
        return {key: value for part in parts for key, value in part.items()}
