"""Host versions of the operators that PyTorch has for CUDA only."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
ATTENTION = {
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_backward,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
    aten._efficient_attention_forward,
    aten._efficient_attention_backward,
}


def _weights(query, key, scale, offset):
    """The tensors are `[batch, heads, tokens, size]`. Query `i` sees the keys up to `i + offset`."""
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(offset)
    return (query.float() @ key.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1), key


def _attend(query, key, value, scale, offset):
    weights, _ = _weights(query, key, scale or query.shape[-1] ** -0.5, offset)
    return weights @ value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)


def _attend_backward(grad, query, key, value, scale, offset):
    scale = scale or query.shape[-1] ** -0.5
    sharing = query.shape[1] // key.shape[1]
    weights, key = _weights(query, key, scale, offset)
    grad_weights = grad.float() @ value.float().repeat_interleave(sharing, 1).mT
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
    shared = (grad_scores.mT @ query.float(), weights.mT @ grad.float())
    return grad_scores @ key, *(each.unflatten(1, (-1, sharing)).sum(2) for each in shared)


def _flash_offset(query, key, causal):
    return key.shape[2] - query.shape[2] if causal else key.shape[2]


def _flash(query, key, value, _dropout=0.0, causal=False, _debug=False, *, scale=None):
    return (_attend(query, key, value, scale, _flash_offset(query, key, causal)),)


def _flash_backward(grad, query, key, value, *rest, scale=None):
    return _attend_backward(grad, query, key, value, scale, _flash_offset(query, key, causal=rest[7]))


def _efficient(query, key, value, bias, _sums, _dropout=0.0, causal=False, *, scale=None):
    assert bias is None
    return (_attend(query, key, value, scale, 0 if causal else key.shape[2]),)


def _efficient_backward(grad, query, key, value, *rest, scale=None):
    causal = len(rest) > 7 and rest[7]
    return _attend_backward(grad, query, key, value, scale, 0 if causal else key.shape[2])


def _lower_right(query, key, value, *_, scale=None):
    """For a float32 `causal_lower_right`. The tensors are `[batch, tokens, heads, size]`."""
    tensors = [each.transpose(1, 2) for each in (query, key, value)]
    return (_attend(*tensors, scale, key.shape[1] - query.shape[1]).transpose(1, 2),)


def _lower_right_backward(grad, query, key, value, *_, scale=None):
    tensors = [each.transpose(1, 2) for each in (grad, query, key, value)]
    return tuple(each.transpose(1, 2) for each in _attend_backward(*tensors, scale, key.shape[1] - query.shape[1]))


def allow_causal_bias(bias):
    """PyTorch cannot construct this subclass of a tensor under a dispatch mode."""
    bias.causal_lower_right = _disable_current_modes()(bias.causal_lower_right)


def _decomposed(operator):
    def call(*args, **kwargs):
        from torch._decomp import decomposition_table

        return decomposition_table[operator](*args, **kwargs)

    return call


ON_HOST = {
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten._fused_rms_norm.default: _decomposed(aten._fused_rms_norm.default),
    aten._fused_rms_norm_backward.default: _decomposed(aten._fused_rms_norm_backward.default),
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._efficient_attention_forward.default: _lower_right,
    aten._efficient_attention_backward.default: _lower_right_backward,
}
