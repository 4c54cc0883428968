"""Megatron's Gated DeltaNet layer, with flash-linear-attention's kernels on a GPU and PyTorch's on a CPU."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ssm.gated_delta_net import common, gdn
from torch import Tensor

from postrain.compat.cpu import delta_rule


def _sequences(cu_seqlens: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts `[1, tokens, ...]` tensors into a pack's sequences."""
    lengths = cu_seqlens.diff().tolist()
    return zip(*(tensor.split(lengths, 1) for tensor in tensors), strict=True)


def _convolve_pack(x: Tensor, weight: Tensor, cu_seqlens: Tensor, **_: Any) -> tuple[Tensor, None]:
    padded = (F.pad(part, (0, 0, weight.shape[1] - 1, 0)) for (part,) in _sequences(cu_seqlens, x))
    return torch.cat([delta_rule.convolve(part, weight) for part in padded], 1).to(x.dtype), None


def _delta_rule_pack(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> tuple[Tensor, None]:
    empty = torch.zeros(1, v.shape[2], k.shape[3], v.shape[3])
    sequences = _sequences(cu_seqlens, q, k, v, g, beta)
    outputs = [delta_rule.delta_rule(q, k, v, g, beta, empty)[0] for q, k, v, g, beta in sequences]
    return torch.cat(outputs, 1).to(v.dtype), None


def kernels_for(cpu: bool) -> tuple[Callable[..., Any], ...]:
    """Returns the convolution, the L2 norm and the delta rule."""
    if cpu:
        return _convolve_pack, delta_rule.l2norm, _delta_rule_pack
    if sys.modules.get("fla", True) is None:  # see `hide_unused_libraries`
        del sys.modules["fla"]
    from fla.modules.convolution import causal_conv1d
    from fla.modules.l2norm import l2norm
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return causal_conv1d, l2norm, chunk_gated_delta_rule


class DeltaNet(gdn.GatedDeltaNet):
    """Gives Megatron this device's kernels, which it would only import. All start anew at each sequence of a pack."""

    gate_params_dtype = torch.float32  # of `A_log` and `dt_bias`, whose exponential would magnify their rounding

    def __init__(self, *, config: Any, **megatron: Any) -> None:
        gdn.causal_conv1d, common.l2norm, gdn.chunk_gated_delta_rule = kernels_for(config.use_cpu_initialization)
        common.HAVE_FLA = True
        super().__init__(config=config, **megatron)
