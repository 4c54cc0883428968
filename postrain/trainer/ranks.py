"""Joins the trainer's process group, and says which part of the model this process holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from postrain.compat.cpu import megatron as cpu_megatron
from postrain.compat.gloo import one_thread_for_lone_groups
from postrain.models.architecture import Architecture
from postrain.models.layout import Layout, pipeline_stages
from postrain.trainer import kernels

_TIMEOUT_MINUTES = 60  # ranks wait for one another while the slowest reads its weights


@dataclass(frozen=True)
class Ranks:
    """This process's place among the trainer's tensor-, data-, expert- and pipeline-parallel ranks.

    `experts` and `layers` are global numbers. With 8 experts and `ep=2`, the second rank has `experts == range(4, 8)`.
    """

    layout: Layout
    device: torch.device
    tp_rank: int
    dp_rank: int
    dp_size: int
    expert_replica: int  # which of the ranks that hold these same experts this is
    experts: range
    layers: range
    first_stage: bool
    last_stage: bool

    def split(self, size: int) -> slice:
        """Returns this rank's share of a dimension that tensor parallelism splits."""
        share = -(-size // self.layout.tp)
        return slice(self.tp_rank * share, min((self.tp_rank + 1) * share, size))

    def split_each(self, sections: Sequence[int]) -> list[slice]:
        """Returns this rank's share of each of several sections that lie one after the other."""
        shares = zip(accumulate(sections, initial=0), map(self.split, sections), strict=False)
        return [slice(start + share.start, start + share.stop) for start, share in shares]

    def owns(self, per_expert: bool) -> bool:
        """Returns whether this is the one rank, of those that hold a tensor, that counts and sends it."""
        return self.expert_replica == 0 if per_expert else self.tp_rank == self.dp_rank == 0


def join(layout: Layout, rank: int, rendezvous: str, device: torch.device) -> None:
    """Joins the process group of all trainer ranks, which meet at the URL `rendezvous`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        kernels.avoid_recompiling()
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(minutes=_TIMEOUT_MINUTES)
    dist.init_process_group(backend, rendezvous, timeout, world_size=layout.workers, rank=rank)


def divide(architecture: Architecture, layout: Layout, device: torch.device) -> Ranks:
    """Sets up Megatron's groups within the current process group, and returns this process's place in them."""
    if device.type != "cuda":
        cpu_megatron.install(device)
    parallel_state.destroy_model_parallel()
    with one_thread_for_lone_groups():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=1,  # the default, tp, would need tp x ep workers
            distributed_timeout_minutes=_TIMEOUT_MINUTES,
            create_gloo_process_groups=False,
        )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # recomputation needs the tracker; nothing draws from it
    stage = parallel_state.get_pipeline_model_parallel_rank()
    share = architecture.experts.count // layout.ep
    expert_offset = share * parallel_state.get_expert_model_parallel_rank()
    return Ranks(
        layout=layout,
        device=device,
        tp_rank=parallel_state.get_tensor_model_parallel_rank(),
        dp_rank=parallel_state.get_data_parallel_rank(),
        dp_size=parallel_state.get_data_parallel_world_size(),
        expert_replica=parallel_state.get_expert_data_parallel_rank(),
        experts=range(expert_offset, expert_offset + share),
        layers=pipeline_stages(architecture, layout.pp)[stage],
        first_stage=stage == 0,
        last_stage=stage == layout.pp - 1,
    )
