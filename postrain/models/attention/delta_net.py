"""Gated DeltaNet in some layers and grouped-query attention in the others, as in Qwen3.5."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from postrain.models.attention.base import ActivationBytes, MicroBatch, Shapes
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.projection import Projection

_CHUNK_TOKENS = 64  # the delta rule keeps its state once for each chunk
_BLOCK_MULTIPLE = 64  # vLLM rounds its blocks of tokens up to a multiple of this or less
_STATES_PER_SEQUENCE = 3  # in vLLM: the running one, the one before it, and one for the prefix cache


@dataclass(frozen=True, kw_only=True)
class DeltaNetHybrid(GroupedQueryAttention):
    """A model's attention where the layers that are recurrent keep a state of fixed size in place of keys and values.

    Such a layer convolves its queries, keys and values over the last `conv_width` tokens. Each value head then decays
    its `[key_dim, value_dim]` state, corrects it toward the token's key and value, and reads it with the query.
    """

    is_recurrent: tuple[bool, ...]  # for each layer
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of a recurrent layer's queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    def module_name(self, layer: int) -> str:
        return "linear_attn" if self.is_recurrent[layer] else super().module_name(layer)

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        if not self.is_recurrent[layer]:
            yield from super().projections(parent, hidden, layer)
            return
        sections = self.sections
        values = sections[-1]
        qkv = "in_proj_qkv"
        yield Projection(parent, qkv, sum(sections), hidden, target=qkv, split="rows", sections=sections, fused="qkvz")
        yield Projection(parent, "in_proj_z", values, hidden, target="in_proj_z", split="rows", fused="qkvz")
        for leaf in ("in_proj_b", "in_proj_a"):  # how strongly each head writes, and how fast it forgets
            yield Projection(
                parent, leaf, self.value_heads, hidden, target=leaf, split="rows", fused="ba", quantization="read_only"
            )
        yield Projection(parent, "out_proj", hidden, values, target="out_proj", split="columns")

    def plain_tensors(self, hidden: int, layer: int) -> Shapes:
        if not self.is_recurrent[layer]:
            return super().plain_tensors(hidden, layer)
        return {
            "conv1d.weight": (sum(self.sections), 1, self.conv_width),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            "norm.weight": (self.value_dim,),
        }

    def first_layers(self, count: int) -> Self:
        return replace(self, is_recurrent=self.is_recurrent[:count])

    def fewest_layers(self) -> int:
        """vLLM sizes its cache by the layers with keys and values, so there has to be one."""
        return self.is_recurrent.index(False) + 1 if False in self.is_recurrent else len(self.is_recurrent)

    def _head_fault(self, tp: int) -> str | None:
        return f"{tp} does not divide DeltaNet's {self.key_heads} key heads" if self.key_heads % tp else None

    def trainer_tp_fault(self, tp: int) -> str | None:
        return super().trainer_tp_fault(tp) or self._head_fault(tp)

    def rollout_tp_fault(self, tp: int) -> str | None:
        return super().rollout_tp_fault(tp) or self._head_fault(tp)

    def cache_bytes_per_token(self, layers: int, tp: int, value_bytes: int, gpu: bool) -> int:
        return super().cache_bytes_per_token(self.is_recurrent.count(False), tp, value_bytes, gpu)

    def _state_bytes(self, tp: int, value_bytes: int) -> int:
        """Returns one layer's state of one sequence: the last inputs of the convolution, and float32 matrices."""
        inputs = (self.conv_width - 1) * sum(self.sections) * value_bytes
        return (inputs + 4 * self.value_heads * self.key_dim * self.value_dim) // tp

    def cache_bytes_per_sequence(self, tp: int, value_bytes: int, gpu: bool) -> int:
        """vLLM has one size of page, so it makes a block of tokens as large as a state, and pads the state.

        It also puts the layers into groups of one kind and size, and pads the last group of each kind.
        """
        token = super().cache_bytes_per_token(1, tp, value_bytes, gpu)
        page = self._state_bytes(tp, value_bytes) + _BLOCK_MULTIPLE * token
        counts = [self.is_recurrent.count(kind) for kind in (True, False)]
        group = min(count for count in counts if count)
        recurrent, full = (-(-count // group) * group for count in counts)
        return (_STATES_PER_SEQUENCE * recurrent + 2 * full) * page  # a last block's rest, and the empty block

    def activation_bytes(self, batch: MicroBatch) -> ActivationBytes:
        """Takes the larger of the two kinds of layer. A recurrent one has several tensors of each head's width."""
        full = super().activation_bytes(batch)
        heads = self.value_heads // batch.tp
        convolved = 2 * sum(self.sections) // batch.tp
        core = heads * (3 * self.key_dim + 6 * self.value_dim + _CHUNK_TOKENS)
        states = heads * self.key_dim * self.value_dim // _CHUNK_TOKENS
        size = batch.tokens * (batch.value_bytes if batch.gpu else 4)  # a CPU computes the recurrence in float32
        kept = size * (batch.hidden + convolved + core + (0 if batch.gpu else core + states))
        return ActivationBytes(max(full.kept, kept), max(full.working, size * (core + 2 * states)))

    def flops_per_token(self, layers: int, context: int) -> int:
        recurrent = sum(self.is_recurrent)
        state = 8 * self.value_heads * self.key_dim * self.value_dim
        return super().flops_per_token(layers - recurrent, context) + recurrent * state

    def cache_bytes_read(self, layers: int, tp: int, value_bytes: int, context: int) -> int:
        """Each state is read and written."""
        states = 2 * sum(self.is_recurrent) * self._state_bytes(tp, value_bytes)
        return super().cache_bytes_read(layers, tp, value_bytes, context) + states

    @property
    def can_share_prompts(self) -> bool:
        return False

    def min_test_context(self) -> int:
        """The state has to pass from one chunk to the next."""
        return _CHUNK_TOKENS
