"""Describes one transformer layer to Megatron, with postrain's linears in place of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import absorbed_mla, dsa
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from postrain.models.architecture import (
    GATED_MLP,
    Architecture,
    GroupedQueryAttention,
    LatentAttention,
    SparseLatentAttention,
)
from postrain.trainer.attention import DenseLatent, SparseLatent
from postrain.trainer.layers import Context, Linear, RoutedExperts, Split

_CAUSAL = {"attn_mask_type": AttnMaskType.causal}


class _PlainLinear(nn.Linear):
    """For a weight that Megatron reads as a parameter."""

    def __init__(self, inputs: int, outputs: int, *, config: Any, **_megatron: Any) -> None:
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)


def _residual_add(scale: float) -> Callable[..., Any]:
    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, _dropout: float) -> Tensor:
        return residual.add(output_and_bias[0], alpha=scale)

    return lambda _training, _fused: add


class _Layer:
    def __init__(self, architecture: Architecture, context: Context, layer: int, norm: Any) -> None:
        self.norm = norm
        self.architecture = architecture
        self.context = context
        self.layer = layer
        self.projections = {p.name: p for p in architecture.layer_projections(layer)}
        self.attention_name = f"model.layers.{layer}.self_attn"

    def linear(self, parent: str, *leaves: str, split: Split = "none", **options: Any) -> Any:
        projections = [self.projections[f"{parent}.{leaf}"] for leaf in leaves]
        return ModuleSpec(Linear, {"context": self.context, "projections": projections, "split": split, **options})

    def grouped_query_attention(self, attention: GroupedQueryAttention, core: Any) -> Any:
        linear = partial(self.linear, self.attention_name)
        norm = self.norm if attention.qk_norm else None
        local_kv_heads = attention.kv_heads // self.context.ranks.layout.tp
        submodules = SelfAttentionSubmodules(
            linear_qkv=linear(
                "q_proj", "k_proj", "v_proj", split="rows", interleave=local_kv_heads, biased=attention.qkv_bias
            ),
            core_attention=core,
            linear_proj=linear("o_proj", split="columns"),
            q_layernorm=norm,
            k_layernorm=norm,
        )
        return ModuleSpec(SelfAttention, _CAUSAL, submodules)

    def sparse_core(self, attention: SparseLatentAttention) -> Any:
        linear = partial(self.linear, self.attention_name)
        indexer = None
        if attention.has_indexer[self.layer]:
            parts = dsa.DSAIndexerSubmodules(
                linear_wq_b=linear("indexer.wq_b"),
                linear_wk=linear("indexer.wk"),
                k_norm=self.norm,
                linear_weights_proj=_PlainLinear,
            )
            indexer = ModuleSpec(dsa.DSAIndexer, submodules=parts)
        return ModuleSpec(dsa.DSAttention, submodules=dsa.DSAttentionSubmodules(indexer=indexer))

    def latent_attention(self, attention: LatentAttention, core: Any) -> Any:
        linear = partial(self.linear, self.attention_name)
        norm = ModuleSpec(self.norm, {"own_eps": attention.latent_norm_eps})
        parts = {
            "linear_q_down_proj": linear("q_a_proj"),
            "linear_q_up_proj": linear("q_b_proj", split="rows"),
            "linear_kv_down_proj": linear("kv_a_proj_with_mqa"),
            "linear_kv_up_proj": linear("kv_b_proj", split="rows"),
            "linear_proj": linear("o_proj", split="columns"),
            "q_layernorm": norm,
            "kv_layernorm": norm,
        }
        if isinstance(attention, SparseLatentAttention):
            submodules = absorbed_mla.AbsorbedMLASelfAttentionSubmodules(
                **parts, core_attention=self.sparse_core(attention)
            )
            return ModuleSpec(SparseLatent, _CAUSAL, submodules)
        return ModuleSpec(DenseLatent, _CAUSAL, MLASelfAttentionSubmodules(**parts, core_attention=core))

    def gated_mlp(self, parent: str) -> Any:
        gate, up, down = GATED_MLP
        return MLPSubmodules(
            linear_fc1=self.linear(parent, gate, up, split="rows"),
            linear_fc2=self.linear(parent, down, split="columns"),
        )

    def mlp(self) -> Any:
        name = self.architecture.mlp_name(self.layer)
        experts = self.architecture.experts
        if self.layer not in experts.layers:
            width = self.architecture.dense_width
            return partial(MLP.as_mlp_submodule, submodules=self.gated_mlp(name), ffn_hidden_size=width)
        routed = [self.projections[f"{name}.experts.{leaf}"] for leaf in GATED_MLP]
        shared = None
        if experts.shared_width:
            shared = partial(SharedExpertMLP, submodules=self.gated_mlp(f"{name}.shared_experts"))
        parts = MoESubmodules(partial(RoutedExperts, context=self.context, projections=routed), shared)
        return partial(MoELayer, submodules=parts)


def layer_spec(architecture: Architecture, context: Context, layer: int, norm: Any, core_attention: Any) -> Any:
    parts = _Layer(architecture, context, layer, norm)
    attention = architecture.attention
    residual_add = _residual_add(architecture.residual_scale)
    submodules = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=(
            parts.grouped_query_attention(attention, core_attention)
            if isinstance(attention, GroupedQueryAttention)
            else parts.latent_attention(attention, core_attention)
        ),
        self_attn_bda=residual_add,
        pre_mlp_layernorm=norm,
        mlp=parts.mlp(),
        mlp_bda=residual_add,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)
