"""PyTorch's attention kernel and norms, in the form that Megatron's layer spec takes."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from postrain.trainer import cpu_ops
from postrain.trainer.packing import Pack, Segment


class BranchPositions:
    """Gives each branch of a pack the rotary positions that follow its trunk, by hooks into one layer.

    Megatron takes such a pack for one long sequence, so each token must find its own angles in its row of the table.
    """

    pack: Pack

    def __init__(self, layer: Any) -> None:
        layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
        if own_table := getattr(layer.self_attention, "rotary_pos_emb", None):  # as latent attention has
            own_table.register_forward_hook(lambda _module, _inputs, table: self._placed(table))

    def _before_layer(self, _layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.pack = kwargs["packed_seq_params"].pack
        return args, kwargs | {"rotary_pos_emb": self._placed(kwargs["rotary_pos_emb"])}

    def _placed(self, table: Any) -> Any:
        if table is None or not self.pack.branches:
            return table
        if isinstance(table, tuple):  # YaRN's comes with a scale
            return table[0][self.pack.depths], *table[1:]
        return table[self.pack.depths]


def _attend_after(attend: Any, query: Tensor, keys: list[Tensor], values: list[Tensor]) -> Tensor:
    """Attends to the joined parts, of which the last belongs to the queries."""
    mask = causal_lower_right(1, 1)  # which allocates two values for each pair, and never uses them
    mask.seq_len_q = query.shape[2]
    mask.seq_len_kv = sum(part.shape[2] for part in keys)
    return attend(query, torch.cat(keys, dim=2), torch.cat(values, dim=2), mask)


def attention_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: list[Segment], scale: float) -> Tensor:
    """Attends within a pack, with one call of PyTorch's kernel for each segment."""
    attend: Any = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    lengths = [segment.length for segment in segments]
    queries, *both = (each.to(query.dtype).transpose(0, 1)[None].split(lengths, 2) for each in (query, key, value))
    attend_after = partial(_attend_after, attend)
    # Each branch keeps its joined keys and values for the backward pass, unless those would outweigh the queries.
    joined = sum(length + sum(lengths[j] for j in after) for length, after in segments if after)
    if joined * (key[0].numel() + value[0].numel()) > query.numel():
        attend_after = partial(checkpoint, attend_after, use_reentrant=False, preserve_rng_state=False)
    mixed = []
    for i, (_, after) in enumerate(segments):
        if after:
            mixed.append(attend_after(queries[i], *([parts[j] for j in (*after, i)] for parts in both)))
        else:
            mixed.append(attend(queries[i], *(parts[i] for parts in both), is_causal=True))
    return torch.cat(mixed, dim=2)[0].transpose(0, 1).contiguous()


class PackedAttention(nn.Module):
    """Causal attention over the segments of a pack, on PyTorch's kernels or, on a CPU, on postrain's."""

    def __init__(self, *, softmax_scale: float | None = None, **_megatron: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any) -> Tensor:
        """Attends within a pack. Queries, keys, values and the result are `[tokens, heads, head_dim]`."""
        attend = cpu_ops.attention if query.is_cpu else attention_by_segment
        return attend(query, key, value, packed_seq_params.pack.segments, self.scale or query.shape[-1] ** -0.5)


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Normalizes in the residual stream's type, which may be wider than the model's, and then rounds."""
        if x.is_cpu:
            return cpu_ops.rms_norm(x, self, zero_centered=False)
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(self.weight.dtype)


class _ZeroCenteredRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Multiplies by 1 + weight in float32. In bfloat16, that sum would lose most of a small weight's digits."""
        if x.is_cpu:
            return cpu_ops.rms_norm(x, self, zero_centered=True)
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(self.weight.dtype)


class Norm:
    """Builds PyTorch's norm, which needs nothing for sequence parallelism while its weight is frozen.

    It is a class because Megatron's `build_module` returns functions uncalled. `plain_weight` is for a norm that is not
    zero-centered in a model whose others are.
    """

    def __new__(
        cls, config: Any, hidden_size: int, eps: float, own_eps: float | None = None, plain_weight: bool = False
    ) -> Any:
        rms = _ZeroCenteredRMSNorm if config.layernorm_zero_centered_gamma and not plain_weight else _RMSNorm
        kind = rms if config.normalization == "RMSNorm" else nn.LayerNorm
        return kind(hidden_size, own_eps or eps, dtype=config.params_dtype)


class NormAcrossHeads(nn.Module):
    """An RMS norm of all heads' queries, or keys, as one vector. Each tensor-parallel rank has `heads` of them."""

    def __init__(self, heads: int, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads * hidden_size, dtype=config.params_dtype))
        self.width = len(self.weight) * config.tensor_model_parallel_size
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """Normalizes `[..., heads, head_dim]`."""
        joined = x.flatten(-2).float()
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(joined.square().sum(-1, keepdim=True))
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)  # which sums the ranks' gradients
        return (joined * (squares / self.width + self.eps).rsqrt() * self.weight).to(x.dtype).view(x.shape)
