"""vLLM's worker for a GPU. Its weights can be exported, and its KV cache takes no more than is really free."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.v1.worker import gpu_worker

from postrain.memory.hardware import GB
from postrain.sampler.arguments import CACHE_LIMITS, OFFLOAD


class Worker(gpu_worker.Worker):
    """vLLM builds this class in place of its own because `engine_arguments` names it as `worker_cls`."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        """Returns vLLM's pool for memory that sleep unmaps, but keeps weights out of it unless they are offloaded.

        That pool is made with CUDA's virtual memory calls, and CUDA IPC cannot export such memory. So are PyTorch's
        expandable segments, which users of Megatron often switch on.
        """
        if tag == "weights" and not self.vllm_config.additional_config[OFFLOAD]:
            return non_expandable_allocations()
        return super()._maybe_get_memory_pool_context(tag)

    def determine_available_memory(self) -> int:
        """Returns the bytes for this rank's KV cache. vLLM gives every rank the least of their results.

        By now the weights, NCCL's buffers and the kernels' workspaces are in place, so what is free can be measured.
        """
        planned = super().determine_available_memory()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        size = self.vllm_config.additional_config[CACHE_LIMITS].size(planned, free)
        print(f"The KV cache gets {size / GB:.2f} GB of the planned {planned / GB:.2f}, with {free / GB:.2f} free.")
        return size
