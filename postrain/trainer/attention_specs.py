"""How Megatron builds each kind of attention. A new kind needs a class here, and an entry in `_SPECS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.core.ssm.gated_delta_net.common import GatedDeltaNetSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import absorbed_mla, dsa
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from torch import nn

from postrain.compat.delta_net import DeltaNet
from postrain.compat.megatron import OwnDownProjections, allow_latent_attention_without_transformer_engine
from postrain.errors import PostrainError
from postrain.models.attention.base import Attention
from postrain.models.attention.delta_net import DeltaNetHybrid
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.models.attention.latent import LatentAttention
from postrain.models.attention.sparse_latent import SparseLatentAttention
from postrain.trainer.attention import Norm, NormAcrossHeads
from postrain.trainer.sparse_attention import TokenParallelIndexer, TokenParallelSparseAttention

_CAUSAL = {"attn_mask_type": AttnMaskType.causal}

allow_latent_attention_without_transformer_engine()


@dataclass(frozen=True)
class LayerParts:
    """What one layer's attention is put together from."""

    layer: int
    tp: int
    # `linear("q_proj", "k_proj")` is the spec of one `Linear` for these projections, frozen weight and adapter.
    linear: Callable[..., Any]
    norm: Any
    core_attention: Any  # softmax(QK)V over all earlier tokens


class AttentionSpec[A: Attention](ABC):
    """The Megatron side of a kind of attention, which `postrain.models` cannot hold as it imports no engine."""

    def __init__(self, attention: A) -> None:
        self.attention = attention

    @abstractmethod
    def transformer_config(self, settings: dict[str, Any], rope_theta: float) -> Any:
        """Returns Megatron's config, from the `settings` that all models have and this attention's own."""

    @abstractmethod
    def module(self, parts: LayerParts) -> Any:
        """Returns the `ModuleSpec` of a layer's `self_attention`.

        The module gets a pack: several sequences in one row, whose boundaries are in `packed_seq_params`. Nothing
        may cross a boundary, so a recurrent state has to be reset at each.
        """

    @abstractmethod
    def parameter_paths(self) -> dict[str, str]:
        """Maps each name in `Attention.plain_tensors` to the attribute of that module which it is loaded into."""

    def split_sections(self, path: str, height: int) -> tuple[int, ...]:
        """Returns the heights of a parameter's sections, if tensor parallelism splits each of them by rows."""
        return ()

    def rotary_percent(self) -> float:
        """Returns the share of each head that `GPTModel` makes rotary embeddings for."""
        return 1.0


class GroupedQuerySpec[A: GroupedQueryAttention](AttentionSpec[A]):
    def transformer_config(self, settings: dict[str, Any], rope_theta: float) -> Any:
        return TransformerConfig(
            **settings,
            num_query_groups=self.attention.kv_heads,
            kv_channels=self.attention.head_dim,
            qk_layernorm=self.attention.qk_norm,
            softmax_scale=self.attention.softmax_scale,
            attention_output_gate=self.attention.output_gate,
        )

    def module(self, parts: LayerParts) -> Any:
        attention = self.attention
        qkv = parts.linear(
            "q_proj",
            "k_proj",
            "v_proj",
            interleave=attention.kv_heads // parts.tp,
            biased=attention.qkv_bias,
            gated_head_dim=attention.head_dim if attention.output_gate else 0,
        )
        submodules = SelfAttentionSubmodules(
            linear_qkv=qkv,
            core_attention=parts.core_attention,
            linear_proj=parts.linear("o_proj"),
            q_layernorm=self._norm(parts, attention.heads),
            k_layernorm=self._norm(parts, attention.kv_heads),
        )
        return ModuleSpec(SelfAttention, _CAUSAL, submodules)

    def _norm(self, parts: LayerParts, heads: int) -> Any:
        if self.attention.norm_across_heads:
            return partial(NormAcrossHeads, heads // parts.tp)
        return parts.norm if self.attention.qk_norm else None

    def parameter_paths(self) -> dict[str, str]:
        biases = {f"{leaf}.bias": f"linear_qkv.biases.{leaf}" for leaf in ("q_proj", "k_proj", "v_proj")}
        return {"q_norm.weight": "q_layernorm.weight", "k_norm.weight": "k_layernorm.weight", **biases}

    def split_sections(self, path: str, height: int) -> tuple[int, ...]:
        split_norm = self.attention.norm_across_heads and path.endswith((".q_layernorm.weight", ".k_layernorm.weight"))
        return (height,) if split_norm or ".biases." in path else ()

    def rotary_percent(self) -> float:
        return self.attention.rotary_share


class DeltaNetSpec(GroupedQuerySpec[DeltaNetHybrid]):
    def transformer_config(self, settings: dict[str, Any], rope_theta: float) -> Any:
        recurrent = {
            "linear_num_key_heads": self.attention.key_heads,
            "linear_num_value_heads": self.attention.value_heads,
            "linear_key_head_dim": self.attention.key_dim,
            "linear_value_head_dim": self.attention.value_dim,
            "linear_conv_kernel_dim": self.attention.conv_width,
        }
        return super().transformer_config(settings | recurrent, rope_theta)

    def module(self, parts: LayerParts) -> Any:
        if not self.attention.is_recurrent[parts.layer]:
            return super().module(parts)
        submodules = GatedDeltaNetSubmodules(
            in_proj=parts.linear("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
            out_norm=ModuleSpec(Norm, {"plain_weight": True}),
            out_proj=parts.linear("out_proj"),
        )
        return ModuleSpec(DeltaNet, submodules=submodules)

    def parameter_paths(self) -> dict[str, str]:
        recurrent = {name: name for name in ("conv1d.weight", "A_log", "dt_bias")}
        return super().parameter_paths() | recurrent | {"norm.weight": "out_norm.weight"}

    def split_sections(self, path: str, height: int) -> tuple[int, ...]:
        if path.endswith(".conv1d.weight"):
            return self.attention.sections
        return (height,) if path.endswith((".A_log", ".dt_bias")) else super().split_sections(path, height)


class _LatentModule(OwnDownProjections, MLASelfAttention):
    pass


class _SparseLatentModule(OwnDownProjections, absorbed_mla.AbsorbedMLASelfAttention):
    pass


class LatentSpec[A: LatentAttention](AttentionSpec[A]):
    def transformer_config(self, settings: dict[str, Any], rope_theta: float) -> Any:
        attention = self.attention
        return MLATransformerConfig(
            **settings,
            multi_latent_attention=True,
            qk_layernorm=True,
            q_lora_rank=attention.q_rank,
            kv_lora_rank=attention.kv_rank,
            qk_head_dim=attention.nope_dim,
            qk_pos_emb_head_dim=attention.rope_dim,
            v_head_dim=attention.v_dim,
            rotary_base=rope_theta,
            **self._rope_settings(),
        )

    def _rope_settings(self) -> dict[str, Any]:
        if not (yarn := self.attention.yarn):
            return {"rope_type": "rope", "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        return {
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_positions,
            **{name: getattr(yarn, name) for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
        }

    def module(self, parts: LayerParts) -> Any:
        submodules = MLASelfAttentionSubmodules(**self._linears_and_norms(parts), core_attention=parts.core_attention)
        return ModuleSpec(_LatentModule, _CAUSAL, submodules)

    def _linears_and_norms(self, parts: LayerParts) -> dict[str, Any]:
        norm = ModuleSpec(parts.norm, {"own_eps": self.attention.latent_norm_eps})
        return {
            "linear_q_down_proj": parts.linear("q_a_proj"),
            "linear_q_up_proj": parts.linear("q_b_proj"),
            "linear_kv_down_proj": parts.linear("kv_a_proj_with_mqa"),
            "linear_kv_up_proj": parts.linear("kv_b_proj"),
            "linear_proj": parts.linear("o_proj"),
            "q_layernorm": norm,
            "kv_layernorm": norm,
        }

    def parameter_paths(self) -> dict[str, str]:
        return {"q_a_layernorm.weight": "q_layernorm.weight", "kv_a_layernorm.weight": "kv_layernorm.weight"}


class _PlainLinear(nn.Linear):
    """A linear layer for a weight that Megatron reads as a parameter."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, **_megatron: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)


class SparseLatentSpec(LatentSpec[SparseLatentAttention]):
    def transformer_config(self, settings: dict[str, Any], rope_theta: float) -> Any:
        period, offset = self._indexer_pattern()
        indexer = {
            "experimental_attention_variant": "dsa",
            "dsa_kernel_backend": "none",
            "dsa_indexer_n_heads": self.attention.index_heads,
            "dsa_indexer_head_dim": self.attention.index_dim,
            "dsa_indexer_topk": self.attention.index_topk,
            "dsa_indexer_topk_freq": period,
            "dsa_indexer_skip_topk_offset": offset,
            "dsa_indexer_rope_interleaved": self.attention.index_rope_interleaved,
            "dsa_indexer_rotate_activation": False,
            "dsa_indexer_k_norm_epsilon": 1e-6,
            "dsa_indexer_loss_coeff": 0.0,
            "dsa_indexer_weights_proj_output_dtype": "fp32",
            "dsa_indexer_weights_proj_use_quantization": False,
        }
        return super().transformer_config(settings | indexer, rope_theta)

    def _indexer_pattern(self) -> tuple[int, int]:
        """Returns the period and offset by which Megatron describes the layers with an indexer."""
        has_indexer = self.attention.has_indexer
        numbers = range(1, len(has_indexer) + 1)
        for period in numbers:
            for offset in numbers:
                if has_indexer == tuple(not dsa.is_dsa_skip_topk_layer(number, offset, period) for number in numbers):
                    return period, offset
        raise PostrainError("config.json: indexer_types must be some full layers and then a repeating pattern.")

    def module(self, parts: LayerParts) -> Any:
        indexer = None
        if self.attention.has_indexer[parts.layer]:
            indexer_parts = dsa.DSAIndexerSubmodules(
                linear_wq_b=parts.linear("indexer.wq_b"),
                linear_wk=parts.linear("indexer.wk"),
                k_norm=parts.norm,
                linear_weights_proj=_PlainLinear,
            )
            indexer = ModuleSpec(TokenParallelIndexer, submodules=indexer_parts)
        core = ModuleSpec(TokenParallelSparseAttention, submodules=dsa.DSAttentionSubmodules(indexer=indexer))
        submodules = absorbed_mla.AbsorbedMLASelfAttentionSubmodules(
            **self._linears_and_norms(parts), core_attention=core
        )
        return ModuleSpec(_SparseLatentModule, _CAUSAL, submodules)

    def parameter_paths(self) -> dict[str, str]:
        return super().parameter_paths() | {
            "indexer.k_norm.weight": "core_attention.indexer.k_norm.weight",
            "indexer.k_norm.bias": "core_attention.indexer.k_norm.bias",
            "indexer.weights_proj.weight": "core_attention.indexer.linear_weights_proj.weight",
        }


_SPECS: dict[type[Attention], type[AttentionSpec[Any]]] = {
    GroupedQueryAttention: GroupedQuerySpec,
    DeltaNetHybrid: DeltaNetSpec,
    LatentAttention: LatentSpec,
    SparseLatentAttention: SparseLatentSpec,
}


def attention_spec(attention: Attention) -> AttentionSpec[Any]:
    """Looks the spec up by the exact class, so that a new kind is never built as the one that it inherits from."""
    return _SPECS[type(attention)](attention)
