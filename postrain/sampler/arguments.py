"""The arguments of vLLM's engine."""

from typing import Any

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.memory.plan import CacheLimits
from postrain.models.weights import BaseWeights
from postrain.nvfp4.modelopt import quantization_config
from postrain.sampler.loader import LOAD_FORMAT

CACHE_LIMITS = "postrain_cache_limits"
OFFLOAD = "postrain_offload"
_CPU_BLOCK_TOKENS = 4  # a group shares its prompt in whole blocks, and the CPU's attention takes any size
_PREFILL_GRAPH_TOKENS = 512  # a longer batch keeps the GPU busy without a graph, and each graph takes memory
_PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern")


def engine_arguments(
    config: Config, base: BaseWeights, kv_cache_bytes: int, gpu: bool, limits: CacheLimits | None = None
) -> dict[str, Any]:
    """Returns the keywords of vLLM's `EngineArgs` for one sampler rank."""
    rollout = config.rollout
    architecture = base.architecture
    spec = AdapterSpec(architecture, config.lora)
    overrides = {**architecture.vllm_overrides, "head_dtype": "float32", "num_hidden_layers": architecture.layers}
    if base.quantized:
        # Whatever the checkpoint declares: the trainer quantizes neither activations nor keys and values.
        overrides["quantization_config"] = quantization_config(base.matrix_formats())
    arguments = {
        "model": str(base.folder),
        "load_format": LOAD_FORMAT,
        # A function, because vLLM would merge a dictionary into the checkpoint's own quantization settings.
        "hf_overrides": _Override(overrides),
        "dtype": config.model.dtype,
        "kv_cache_dtype": "bfloat16" if gpu and config.model.dtype == "bfloat16" else "auto",
        "kv_cache_memory_bytes": kv_cache_bytes,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # not the model's own defaults, which may hold a top-k or a penalty
        "logprobs_mode": "processed_logprobs",
        "max_model_len": rollout.max_length,
        "max_num_seqs": rollout.max_sequences,
        "max_num_batched_tokens": rollout.batch_tokens,
        "enable_prefix_caching": True,
        "enable_chunked_prefill": True,
        "enable_lora": True,
        "max_loras": 1,
        "max_lora_rank": spec.served_rank,
        "enable_moe_shared_loras": spec.shared_outer,
        # Each rank is a Ray actor with an engine of its own, and all ranks of a replica get the same calls.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tp,
        "data_parallel_size": rollout.dp,
        "enable_expert_parallel": rollout.expert_parallel or rollout.dp > 1,
        "all2all_backend": "allgather_reducescatter",  # the only one that carries each token's adapter to its experts
        "enable_return_routed_experts": config.algo.routing_replay,
        "seed": 0,
        "disable_log_stats": True,
    }
    if gpu:
        return arguments | {
            "enable_sleep_mode": config.cluster.colocate,
            # The cache's size is given, so the share only sets how much of the GPU vLLM wants to find free.
            "gpu_memory_utilization": 0.1,
            "worker_cls": "postrain.sampler.worker.Worker",
            "additional_config": {
                "gdn_prefill_backend": "triton",  # the trainer's algorithm; FlashInfer's would be built or downloaded
                CACHE_LIMITS: limits or CacheLimits(kv_cache_bytes, 0),
                OFFLOAD: config.cluster.offload,
            },
            "linear_backend": "marlin",  # which is precompiled, unlike vLLM's own choice on an H100
            "compilation_config": {"max_prefill_cudagraph_capture_tokens": _PREFILL_GRAPH_TOKENS},
        }
    return arguments | {"enforce_eager": True, "block_size": _CPU_BLOCK_TOKENS}


class _Override:
    """Changes the Hugging Face config that vLLM has read. Of a multimodal model, it keeps the text model's."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __call__(self, hf_config: Any) -> Any:
        hf_config = getattr(hf_config, "text_config", hf_config)
        hf_config.update(self.values)
        for key in _PER_LAYER_KEYS:  # model.layers may have left out the last layers
            if entries := getattr(hf_config, key, None):
                setattr(hf_config, key, entries[: hf_config.num_hidden_layers])
        return hf_config
