"""vLLM's CPU worker, with postrain's kernels put in place before it builds a model."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from postrain.compat.cpu.vllm import (
    delta_net,
    experts,
    graphs,
    linear,
    logprobs,
    residual,
    rotary,
    routes,
    runner_ops,
    sparse_attention,
)


class TorchCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for module in (runner_ops, linear, experts, sparse_attention, delta_net, residual, rotary, routes, logprobs):
            module.install()
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        set_num_threads = torch.set_num_threads  # vLLM disables it to protect a core binding that is not made here
        super().init_device()
        torch.set_num_threads = set_num_threads

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        residual.upcast_embeddings(self.model_runner.get_model())
        graphs.replay_decoding(self.model_runner)

    def discard(self, tags: tuple[str, ...]) -> None:
        """Keeps the cache, which vLLM's own worker refuses to discard. The engine around it sleeps as on a GPU."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Has nothing to bring back."""
