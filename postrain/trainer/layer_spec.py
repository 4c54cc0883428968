"""Describes one transformer layer to Megatron, with postrain's linears in place of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from postrain.models.architecture import Architecture
from postrain.models.projection import GATED_MLP
from postrain.trainer.attention_specs import LayerParts, attention_spec
from postrain.trainer.layers import Context, Linear, RoutedExperts


def _residual_add(scale: float) -> Callable[..., Any]:
    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, _dropout: float) -> Tensor:
        return residual.add(output_and_bias[0], alpha=scale)

    return lambda _training, _fused: add


class _LayerBuilder:
    def __init__(self, architecture: Architecture, context: Context, layer: int) -> None:
        self.architecture = architecture
        self.context = context
        self.layer = layer
        self.projections = {p.name: p for p in architecture.layer_projections(layer)}

    def linear(self, parent: str, *leaves: str, **options: Any) -> Any:
        projections = [self.projections[f"{parent}.{leaf}"] for leaf in leaves]
        return ModuleSpec(Linear, {"context": self.context, "projections": projections, **options})

    def attention(self, norm: Any, core_attention: Any) -> Any:
        linear = partial(self.linear, self.architecture.attention_name(self.layer))
        parts = LayerParts(self.layer, self.context.ranks.layout.tp, linear, norm, core_attention)
        return attention_spec(self.architecture.attention).module(parts)

    def gated_mlp(self, parent: str) -> Any:
        gate, up, down = GATED_MLP
        return MLPSubmodules(
            linear_fc1=self.linear(parent, gate, up),
            linear_fc2=self.linear(parent, down),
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
            shared = partial(SharedExpertMLP, submodules=self.gated_mlp(f"{name}.{experts.shared_name}"))
        parts = MoESubmodules(partial(RoutedExperts, context=self.context, projections=routed), shared)
        return partial(MoELayer, submodules=parts)


def layer_spec(architecture: Architecture, context: Context, layer: int, norm: Any, core_attention: Any) -> Any:
    """Returns the `ModuleSpec` of one layer. `norm` and `core_attention` are the classes of this device's kernels."""
    builder = _LayerBuilder(architecture, context, layer)
    residual_add = _residual_add(architecture.residual_scale)
    submodules = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=builder.attention(norm, core_attention),
        self_attn_bda=residual_add,
        pre_mlp_layernorm=norm,
        mlp=builder.mlp(),
        mlp_bda=residual_add,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)
