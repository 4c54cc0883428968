"""Differentiable linear operations over packed or plain weights, on any device.

Forward and input gradient both decode from the one packed copy; nothing decoded is kept between them.
"""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from postrain.nvfp4 import fp8
from postrain.nvfp4.codec import HEAD_STRETCH_VALUES, Fp8, Packed, Weight
from postrain.nvfp4.devices import backend
from postrain.nvfp4.groups import Groups, one_group
from postrain.nvfp4.marlin import EngineWeight

_RANK_MULTIPLE = 8  # a GPU's grouped GEMM needs rows of a multiple of 16 bytes


def products(weight: EngineWeight, device: torch.device) -> ModuleType:
    """Returns the module that multiplies by this weight."""
    return fp8 if isinstance(weight, Fp8) else backend(device)


def as_used(weight: EngineWeight, dtype: torch.dtype) -> EngineWeight:
    return weight.to(dtype) if isinstance(weight, Tensor) else weight


def checked_groups(x: Tensor, weight: EngineWeight, groups: Groups) -> Groups:
    """Returns the groups in which `x` is multiplied by `weight`. The kernels rely on this check of the shapes."""
    if weight.shape[0] == 1:  # one matrix, shared by all groups
        groups = one_group(len(x))
    if (len(groups), groups.rows, x.shape[1]) != (weight.shape[0], len(x), weight.shape[2]):
        raise ValueError(f"Cannot multiply {tuple(x.shape)}, cut at {groups.bounds}, by {tuple(weight.shape)}.")
    return groups


def with_padded_rank(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    padding = -a.shape[1] % _RANK_MULTIPLE
    return (F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))) if padding else (a, b)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: EngineWeight, groups: Groups, out_dtype: torch.dtype) -> Tensor:
        ctx.weight = weight
        ctx.groups = groups
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return products(weight, x.device).matmul(x, as_used(weight, x.dtype), groups, out_dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        (x,) = ctx.saved_tensors
        kernels = products(ctx.weight, grad.device)
        grad_x = None
        grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = kernels.input_grad(grad, as_used(ctx.weight, ctx.dtype), ctx.groups, ctx.dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = kernels.weight_grad(grad, x, ctx.groups)
        return grad_x, grad_weight, None, None


def grouped_linear(x: Tensor, weight: EngineWeight, groups: Groups, out_dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x @ W[e].T` for the rows of each expert `e`, as `[rows, out]`.

    `x` is `[rows, in]`, sorted by expert, and `weight` is `[experts, out, in]` in any format. A plain weight is
    rounded to `x`'s type for the product, so it can be a float32 master weight.

        grouped_linear(x, weight, Groups([3, 0, 5]))  # 3 rows for expert 0, none for expert 1 and 5 for expert 2
    """
    groups = checked_groups(x, weight, groups)
    if not torch.is_grad_enabled():
        return products(weight, x.device).matmul(x, as_used(weight, x.dtype), groups, out_dtype or x.dtype)
    return _GroupedLinear.apply(x, weight, groups, out_dtype or x.dtype)


def linear(x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x @ W.T` for `x` of shape `[..., in]` and a weight `[out, in]` in any format."""
    rows = x.reshape(-1, x.shape[-1])
    out = grouped_linear(rows, weight.unsqueeze(0), one_group(len(rows)), out_dtype)
    return out.view(*x.shape[:-1], weight.shape[0])


def head_logits(hidden: Tensor, weight: Weight) -> Tensor:
    """Returns float32 `[tokens, vocab]` logits. An NVFP4 head is decoded in stretches, as it can outgrow the buffer."""
    if not isinstance(weight, Packed):
        return linear(hidden, weight, torch.float32)
    height, width = weight.shape
    step = HEAD_STRETCH_VALUES // width
    logits = hidden.new_empty(*hidden.shape[:-1], height, dtype=torch.float32)
    for rows in (slice(start, start + step) for start in range(0, height, step)):
        logits[..., rows] = linear(hidden, weight.rows(rows), torch.float32)
    return logits


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Returns the whole weight as a new tensor, for the rare consumer that cannot multiply through `linear`."""
    out = torch.empty(weight.shape, dtype=torch.float32, device=weight.codes.device)
    backend(out.device).decode(weight.codes, weight.block_scales, out)
    return out.mul_(weight.global_scale[..., None, None]).to(dtype)
