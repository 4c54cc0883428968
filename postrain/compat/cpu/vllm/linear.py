"""Dense layers and their adapters, on the kernels that the trainer uses."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization import modelopt

from postrain.compat.vllm import compute_logits_as_the_trainer
from postrain.nvfp4 import cpu
from postrain.nvfp4.adapted import Factors
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.formats import format_of
from postrain.nvfp4.groups import Groups, one_group
from postrain.nvfp4.ops import linear

_APPLY_IN_TWO_PASSES = BaseLinearLayerWithLoRA._apply_sync


def slots_in_use(slots: Tensor) -> list[tuple[int, Tensor | None]]:
    """Returns each LoRA slot that a token has, with a `[tokens, 1]` mask of its tokens unless it has them all."""
    found = slots.unique().tolist()
    return [(slot, (slots == slot)[:, None] if len(found) > 1 else None) for slot in found if slot >= 0]


def slot_of_all(in_use: Sequence[tuple[int, Tensor | None]]) -> int | None:
    """Returns the slot that all tokens have, if they do."""
    return in_use[0][0] if len(in_use) == 1 and in_use[0][1] is None else None


def factors_in(slot: int, a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Factors]:
    """Returns each sibling's A and B from vLLM's stacks of all slots."""
    return [(down[slot], up[slot]) for down, up in zip(a, b, strict=True)]


def add_lora(
    outs: Sequence[Tensor], x: Tensor, adapters: list[Factors], groups: Groups, mask: Tensor | None, scale: float = 1.0
) -> None:
    """Adds one slot's adapters to the siblings' outputs, in the rows that `mask` marks or else in all."""
    cpu.adapted_matmul(outs, x if mask is None else x * mask, None, adapters, groups, scale)


class GroupedPunicaWrapper(PunicaWrapperCPU):
    """Applies LoRA with one product per adapter. The base class gathers a copy of the adapter for every token."""

    in_use: Sequence[tuple[int, Tensor | None]] = ()

    @cached_property
    def _products(self) -> dict[tuple[int, ...], cpu.AdaptedProduct]:
        return {}

    def product(
        self, weight: Weight | None, a: Sequence[Tensor], b: Sequence[Tensor], slot: int, groups: Groups
    ) -> cpu.AdaptedProduct:
        """Returns a layer's product with one slot's adapter. It is made anew if a weight has moved, as when shared."""
        tensors = *a, *b, *(() if weight is None else format_of(weight).tensors(weight))
        key = slot, *map(Tensor.data_ptr, tensors)
        if key not in self._products:
            stack = weight if weight is None or len(weight.shape) == 3 else weight.unsqueeze(0)
            self._products[key] = cpu.AdaptedProduct(stack, factors_in(slot, a, b), groups)
        return self._products[key]

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self.in_use = slots_in_use(self.token_lora_indices)
        # Data-parallel ranks send this along with their tokens. vLLM reads it where its GPU wrapper has it.
        self.token_mapping_meta = SimpleNamespace(token_lora_mapping=self.token_lora_indices)

    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float, widths: Any, **_: Any
    ) -> None:
        out = y.view(-1, y.shape[-1])
        rows = x.flatten(0, -2)
        group = one_group(rows.shape[0])
        if scale == 1 and (slot := slot_of_all(self.in_use)) is not None:
            self.product(None, a, b, slot, group)(rows, group, out)
            return
        for slot, mask in self.in_use:
            add_lora(out.split_with_sizes(widths, 1), rows, factors_in(slot, a, b), group, mask, scale)


def _affine(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return linear(x, weight) if bias is None else linear(x, weight) + bias


class PackedLinearKernel(EmulationNvFp4LinearKernel):
    """Multiplies from an NVFP4 weight's packed bytes, and leaves the activations unquantized, as the trainer does."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """Leaves the checkpoint's bytes as they are."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _affine(x, Packed(layer.weight, layer.weight_scale, layer.weight_global_scale), bias)


def _use_plain_weight(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = _affine


def _apply_with_lora(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies by a plain weight and its adapter in one pass, as the trainer does. Other cases are left to vLLM."""
    wrapper = layer.punica_wrapper
    base = layer.base_layer
    slot = slot_of_all(wrapper.in_use)
    is_plain = bias is None and getattr(base, "cpu_linear", None) is _affine
    if slot is None or not (is_plain and x.dim() == 2 and cpu.fuses_adapters(x, base.weight)):
        return _APPLY_IN_TWO_PASSES(layer, x, bias)
    group = one_group(x.shape[0])
    return wrapper.product(base.weight, layer.lora_a_stacked, layer.lora_b_stacked, slot, group)(x, group)


def _router_logits(gate: Any, x: Tensor) -> Any:
    return gate._return(linear(x, gate.weight, gate.out_dtype))


def install() -> None:
    """Sends every dense product through the trainer's `linear`, so that both engines round alike."""
    modelopt.init_nvfp4_linear_kernel = lambda **_: PackedLinearKernel(NvFp4LinearLayerConfig())
    utils.dispatch_cpu_unquantized_gemm = _use_plain_weight
    BaseLinearLayerWithLoRA._apply_sync = _apply_with_lora
    GateLinear.forward = _router_logits
    compute_logits_as_the_trainer()
