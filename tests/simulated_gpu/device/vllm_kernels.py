"""The kernels that vLLM compiles or fetches as it runs: CuTe's, FlashInfer's and DeepGEMM's. They return zeros."""

import functools
from types import SimpleNamespace

import torch

from tests.simulated_gpu.device.launches import launch, require_on_device


def _kernel(results):
    """Holds a call's tensors against the device's memory. `results` makes what the call returns."""

    @functools.wraps(results)
    def call(*args, **kwargs):
        require_on_device(results.__name__, args, kwargs)
        launch(lambda *_: None, args, kwargs)
        return results(*args, **kwargs)

    return call


@_kernel
def _in_place(*_args, **_kwargs):
    """Writes into a tensor that it is given."""


@_kernel
def _ragged_attention(query, value, out=None, return_lse=False, **_):
    out = query.new_zeros(*query.shape[:-1], value.shape[-1]) if out is None else out
    return (out, query.new_zeros(query.shape[:-1], dtype=torch.float32)) if return_lse else out


@_kernel
def _latent_attention(query, kv_lora_rank, out=None, return_lse=False, **_):
    out = query.new_zeros(*query.shape[:-1], kv_lora_rank) if out is None else out
    return (out, query.new_zeros(query.shape[:-1], dtype=torch.float32)) if return_lse else out


@_kernel
def _index_scores(queries, keys, *_args, **_kwargs):
    return queries[0].new_zeros(len(queries[0]), len(keys[0]), dtype=torch.float32)


@_kernel
def _paged_index_scores(queries, _cache, _weights, _lengths, _blocks, _schedule, longest, **_):
    return queries[0].new_zeros(queries[0].shape[:2].numel(), longest, dtype=torch.float32)


@_kernel
def _index_schedule(lengths, _block_tokens, multiprocessors, **_):
    return lengths.new_zeros(multiprocessors + 1, 2, dtype=torch.int32)


def use_this_runtime(wrapper):
    """Sleep copies the weights through the first libcudart that the process has mapped, which may be NVIDIA's."""
    wrapper.find_loaded_library = lambda _name: "libcudart.so.13"


def install(_worker):
    from cutlass import cute
    from flashinfer import decode, prefill, rope
    from vllm.utils import deep_gemm

    cute.compile = lambda *_args, **_kwargs: _in_place
    rope.apply_rope_with_cos_sin_cache_inplace = _in_place
    prefill.trtllm_ragged_attention_deepseek = _ragged_attention
    decode.trtllm_batch_decode_with_kv_cache_mla = _latent_attention
    paged = SimpleNamespace(trtllm_paged_attention_context=_in_place, trtllm_paged_attention_decode=_in_place)
    prefill.get_trtllm_gen_fmha_module = decode.get_trtllm_gen_fmha_module = lambda: paged
    library = SimpleNamespace(
        get_num_sms=lambda: torch.cuda.get_device_properties().multi_processor_count,
        fp8_fp4_mqa_logits=_index_scores,
        fp8_fp4_paged_mqa_logits=_paged_index_scores,
        get_paged_mqa_logits_metadata=_index_schedule,
    )
    deep_gemm._import_deep_gemm = lambda: library
