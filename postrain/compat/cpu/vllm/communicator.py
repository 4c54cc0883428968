"""The two collectives that carry tokens between data-parallel ranks and their experts, which vLLM's CPU side lacks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    """Gathers and scatters matrices with a row for each token. `sizes` says how many rows each rank has."""

    def all_gatherv(self, input_: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        """Returns each tensor with the rows of all ranks, in their order."""
        return [self._all_rows(tensor, dim, sizes) for tensor in input_]

    def _all_rows(self, tensor: Tensor, dim: int, sizes: list[int]) -> Tensor:
        rows = tensor.movedim(dim, -1)
        padded = F.pad(rows, (0, max(sizes) - rows.shape[-1])).contiguous()  # gloo gathers equal shapes only
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self.device_group)
        kept = [part[..., :size].movedim(-1, dim) for part, size in zip(parts, sizes, strict=True)]
        return torch.cat(kept, dim).contiguous()

    def reduce_scatterv(self, input_: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """Returns this rank's rows of the sum over all ranks."""
        total = input_.to(torch.float32, copy=True)
        dist.all_reduce(total, group=self.device_group)
        return total.split(sizes, dim)[self.rank_in_group].to(input_.dtype)
