"""Tells vLLM which of postrain's classes stand in for its compiled kernels."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

_HERE = "postrain.compat.cpu.vllm"


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform for the official wheel, which has none of the C++ kernels that the base class expects."""

    @classmethod
    def get_cpu_architecture(cls) -> Any:
        return CpuArchEnum.OTHER  # on x86, vLLM would ask for triton-cpu and its own C++ kernels

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing: the wheel's kernels are all for CUDA."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla:
            return f"{_HERE}.sparse_attention.TorchMLABackend"
        return f"{_HERE}.attention.TorchAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{_HERE}.linear.GroupedPunicaWrapper"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{_HERE}.communicator.GlooCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Selects postrain's worker and PyTorch's operations, and keeps the scheduler's settings as they were given."""
        scheduler = vllm_config.scheduler_config
        cache = vllm_config.cache_config
        vllm_config.parallel_config.worker_cls = f"{_HERE}.worker.TorchCpuWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        # The base class takes these away from latent attention, whose stock CPU kernel cannot handle them.
        chunked = scheduler.enable_chunked_prefill
        tokens = scheduler.max_num_batched_tokens
        caching = cache.enable_prefix_caching
        block_size = cache.block_size
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill = chunked
        scheduler.max_num_batched_tokens = tokens
        cache.enable_prefix_caching = caching
        cache.block_size = block_size

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Applies the patches that must be in place before vLLM checks its config."""
        from vllm.config import VllmConfig
        from vllm.model_executor.layers.quantization.modelopt import ModelOptMixedPrecisionConfig, ModelOptNvFp4Config
        from vllm.model_executor.models import registry

        # Of what this refuses, postrain asks for routed experts only, which `routes` adds.
        VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _self: []
        # vLLM refuses float32, in which a test can compare logprobs exactly.
        ModelOptNvFp4Config.get_supported_act_dtypes = lambda _self: [torch.bfloat16, torch.float32]
        ModelOptMixedPrecisionConfig.get_supported_act_dtypes = lambda _self: [torch.bfloat16, torch.float32]
        # vLLM inspects a model's class in a second interpreter, to keep CUDA out of this one. That takes up to 20 s.
        registry._run_in_subprocess = lambda inspect: inspect()
