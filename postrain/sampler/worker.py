"""vLLM's worker for a GPU, which takes less for the KV cache than planned if less is really free."""

import torch
from vllm.v1.worker import gpu_worker

from postrain.memory.hardware import GB
from postrain.sampler.arguments import CACHE_LIMITS


class Worker(gpu_worker.Worker):
    """vLLM builds this class in place of its own because `engine_arguments` names it as `worker_cls`."""

    def determine_available_memory(self) -> int:
        """Returns the bytes for this rank's KV cache. vLLM gives every rank the least of their results.

        By now the weights, NCCL's buffers and the kernels' workspaces are in place, so what is free can be measured.
        """
        planned = super().determine_available_memory()
        least, spare = self.vllm_config.additional_config[CACHE_LIMITS]
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        size = min(planned, max(free - spare, least))
        print(f"The KV cache gets {size / GB:.2f} GB of the planned {planned / GB:.2f}, with {free / GB:.2f} free.")
        return size
