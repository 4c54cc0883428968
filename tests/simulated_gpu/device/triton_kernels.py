"""Triton's launches. The kernels that decide control flow run in Triton's interpreter; most others do nothing."""

import functools
import os
from types import SimpleNamespace

import torch

from tests.simulated_gpu.device import launches, values
from tests.simulated_gpu.device.launches import launch, tensors_in

MOST_SHARED_BYTES = 227 << 10
_BOOKKEEPING = ("vllm.v1.worker.gpu.input_batch", "vllm.v1.worker.gpu.buffer_utils", "vllm.v1.worker.gpu.block_table")
_INTERPRETED = ("_prompt_logprobs_token_ids_kernel", "_gumbel_combine_kernel")
_MOST_INTERPRETED_BYTES = launches.MOST_VALUES // 1024


def _sample(local_argmax_ptr, local_max_ptr, expanded_idx_mapping_ptr, seeds_ptr, pos_ptr, **_):
    values.write_tokens(local_argmax_ptr[:, 0], seeds_ptr[expanded_idx_mapping_ptr.long()], pos_ptr)
    local_max_ptr[:, 0] = 1


def _meet_factors(factors):
    """One B, or a table of their addresses."""
    for address in factors.tolist() if factors.dtype == torch.uint64 else [factors.data_ptr()]:
        values.meet_factor(address)


def _expand(lora_ptr, lora_ids, **_):
    if (lora_ids >= 0).any():
        _meet_factors(lora_ptr)


def _expand_experts(B_ptrs=None, b_ptr=None, IS_PRIMARY=False, adapter_enabled=None, adapter_enabled_ptr=None, **_):
    if not IS_PRIMARY and (adapter_enabled_ptr if adapter_enabled is None else adapter_enabled)[0]:
        _meet_factors(b_ptr if B_ptrs is None else B_ptrs)


_SUPPLIED = {
    "_gumbel_sample_kernel": _sample,
    "_topk_log_softmax_kernel": lambda output_ptr, topk_ids_ptr, **_: values.write_logprobs(output_ptr, topk_ids_ptr),
    "_lora_expand_kernel": _expand,
    "_fused_moe_lora_kernel": _expand_experts,
    "_fused_moe_lora_one_shot_kernel": _expand_experts,
    "_fused_moe_lora_small_batch_kernel": _expand_experts,
}


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _interpret(function, grid, **arguments):
    _interpreted(function).run(grid=grid, warmup=False, **arguments)


def _interpret_in_float32(function, grid, **arguments):
    """The interpreter cannot multiply in bfloat16."""
    narrow = {name: each for name, each in arguments.items() if getattr(each, "dtype", None) == torch.bfloat16}
    wide = {name: tensor.float() for name, tensor in narrow.items()}
    _interpret(function, grid, **arguments | wide)
    if "out" in narrow:
        narrow["out"].copy_(wide["out"])


def _stand_in(function, grid, arguments):
    name = function.__name__
    module = function.__module__
    if name == "_prepare_pos_seq_lens_kernel":
        launch(values.begin_forward_pass)
    if name in _SUPPLIED:
        launch(_SUPPLIED[name], **arguments)
    elif module in _BOOKKEEPING or name in _INTERPRETED:
        launch(_interpret, function, grid, **arguments)
    elif module.startswith("postrain.") and arguments["codes"].numel() <= _MOST_INTERPRETED_BYTES:
        launch(_interpret_in_float32, function, grid, **arguments)


class _Driver:
    """What Triton asks of a card before it compiles."""

    get_current_device = staticmethod(torch.cuda.current_device)
    get_device_capability = staticmethod(torch.cuda.get_device_capability)

    def __init__(self):
        self.utils = SimpleNamespace(get_device_properties=self.properties)

    def properties(self, device):
        cores = torch.cuda.get_device_properties(device).multi_processor_count
        return {"max_shared_mem": MOST_SHARED_BYTES, "multiprocessor_count": cores, "warpSize": 32}

    def get_current_stream(self, device):
        return torch.cuda.current_stream(device).cuda_stream

    def get_active_torch_device(self):
        return torch.device("cuda", torch.cuda.current_device())

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 10 * int(os.environ["SIMULATED_GPU_MAJOR"]), 32)


def skip_autotuning(autotuner):
    """No kernel takes any time here, so each gets the first of its configurations."""
    autotuner.Autotuner._bench = lambda *_args, **_kwargs: [1.0, 1.0, 1.0]


def install(jit):
    from triton.runtime.driver import driver

    driver.set_active(_Driver())
    compile_kernel = jit.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        compiled = None
        if os.environ.get("SIMULATED_GPU_COMPILE"):
            compiled = compile_kernel(self, *args, grid=grid, warmup=True, **kwargs)
            assert compiled.metadata.shared <= MOST_SHARED_BYTES, f"{self.fn.__name__} needs too much shared memory."
        if not warmup:
            bound = self.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in self.arg_names})
            bound.apply_defaults()
            launches.require_on_device(self.fn.__name__, tensors_in(dict(bound.arguments)))
            _stand_in(self.fn, grid, dict(bound.arguments))
        return compiled

    jit.JITFunction.run = run
    jit.JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)
