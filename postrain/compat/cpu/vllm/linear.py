"""Dense layers and their adapters, on the kernels that the trainer uses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import modelopt

from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.groups import one_group
from postrain.nvfp4.ops import grouped_lora, linear


class Punica(PunicaWrapperCPU):
    """Multiplies once per adapter. The base class gathers a copy of the adapter for every token."""

    in_use: Sequence[tuple[int, Tensor | None]] = ()  # each slot, with a mask of its tokens unless it has them all

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        slots = self.token_lora_indices
        found = slots.unique().tolist()
        self.in_use = [(slot, (slots == slot)[:, None] if len(found) > 1 else None) for slot in found if slot >= 0]

    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float, widths: Any, **_: Any
    ) -> None:
        outputs = y.view(-1, y.shape[-1]).split(list(widths), 1)
        rows = x.flatten(0, -2)
        for slot, mask in self.in_use:
            for output, down, up in zip(outputs, a, b, strict=True):
                change = grouped_lora(rows, down[slot], up[slot], one_group(len(rows)), scale)
                output.add_(change if mask is None else change * mask)


def _affine(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return linear(x, weight) if bias is None else linear(x, weight) + bias


class PackedLinear(EmulationNvFp4LinearKernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        """The checkpoint's bytes are used as they are."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _affine(x, Packed(layer.weight, layer.weight_scale, layer.weight_global_scale), bias)


def _use_plain_weight(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = _affine


def _router_logits(gate: Any, x: Tensor) -> Any:
    return gate._return(linear(x, gate.weight, gate.out_dtype))


def _vocabulary_logits(_processor: Any, head: Any, hidden: Tensor, _bias: None) -> Tensor:
    """vLLM's own way to float32 logits would convert the whole matrix at every step."""
    return linear(hidden, head.weight, torch.float32)


def install() -> None:
    modelopt.init_nvfp4_linear_kernel = lambda **_: PackedLinear(NvFp4LinearLayerConfig())
    utils.dispatch_cpu_unquantized_gemm = _use_plain_weight
    GateLinear.forward = _router_logits
    LogitsProcessor._apply_head = _vocabulary_logits
