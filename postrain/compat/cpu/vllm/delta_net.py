"""Gated DeltaNet over vLLM's cache of states, with the recurrences that the trainer uses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from postrain.compat.cpu.delta_rule import convolve, delta_rule, l2norm


def _advance(layer: Any, qkv: Tensor, b: Tensor, a: Tensor, slots: Tensor, begun: Tensor) -> Tensor:
    """Moves the states in `slots` on by `[requests, tokens, ...]` inputs, from zeros where not yet `begun`."""
    inputs, states = layer.kv_cache
    inputs = inputs.mT if is_conv_state_dim_first() else inputs  # [slots, earlier tokens, channels]
    window = torch.cat([inputs[slots].where(begun[:, None, None], 0), qkv], 1)
    inputs[slots] = window[:, qkv.shape[1] :]
    widths = [width // layer.tp_size for width in (layer.key_dim, layer.key_dim, layer.value_dim)]
    query, key, value = convolve(window, layer.conv1d.weight[:, 0]).to(qkv.dtype).split(widths, -1)
    sharing = layer.num_v_heads // layer.num_k_heads
    query, key = (l2norm(x.unflatten(-1, (-1, layer.head_k_dim))).repeat_interleave(sharing, 2) for x in (query, key))
    value = value.unflatten(-1, (-1, layer.head_v_dim))
    decay = -layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)
    state = states[slots].where(begun[:, None, None, None], 0).mT  # vLLM has the values' dimension first
    output, state = delta_rule(query, key, value, decay, b.float().sigmoid(), state.float())
    states[slots] = state.mT.to(states.dtype)
    return output


def _core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any) -> None:
    """Computes a layer for one step, with one call for all requests that have equally many new tokens."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    name = getattr(layer_name, "value", layer_name)
    step = context.attn_metadata[name]
    bounds = step.non_spec_query_start_loc.long()
    counts = bounds.diff()
    slots = step.non_spec_state_indices_tensor.long()
    begun = torch.ones_like(counts, dtype=torch.bool) if step.has_initial_state is None else step.has_initial_state
    for count in sorted(set(counts.tolist()) - {0}):
        (requests,) = torch.where(counts == count)
        tokens = bounds[requests, None] + torch.arange(count)
        inputs = mixed_qkv[tokens], b[tokens], a[tokens]
        output = _advance(context.no_compile_layers[name], *inputs, slots[requests], begun[requests])
        core_attn_out[tokens] = output.to(core_attn_out.dtype)


def install() -> None:
    """Puts this where vLLM looks for its C++ operation, and keeps it from registering that one."""
    gdn_attention.register_cpu_gdn_attention_ops = lambda: vars(torch.ops.vllm).update(cpu_gdn_attention_core=_core)
