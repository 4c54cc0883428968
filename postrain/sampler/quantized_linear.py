"""How vLLM multiplies by quantized dense weights: by exactly the checkpoint's values, and with 16-bit activations.

vLLM's own methods give fused siblings one scale, round FP8 scales to bfloat16 for Marlin, and have no float32 logits
from a quantized head.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTokenSym, kNvfp4Static
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from postrain.nvfp4.codec import BLOCK, Fp8, Packed, Weight
from postrain.nvfp4.modelopt import FP8_ALGO, NVFP4_ALGO
from postrain.nvfp4.ops import linear


def _plus(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias


@register_weight_loader_v2_supported_method
class Nvfp4Linear(modelopt.ModelOptLinearMethod):
    """vLLM's kernel takes the largest of the siblings' global scales. This scales the others' outputs back."""

    def __init__(self) -> None:
        super().__init__(modelopt.QuantSpec(weight=kNvfp4Static, activation=None), modelopt.CkptCtx(group_size=BLOCK))
        self.ratios: Tensor | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(layer, ParallelLMHead):
            return
        scales = layer.weight_scale_2.data
        if len(set(scales.tolist())) > 1:
            widths = torch.tensor(layer.logical_widths, device=scales.device)
            self.ratios = (scales / scales.max()).repeat_interleave(widths)
            scales.fill_(scales.max())
        super().process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.ratios is None:
            return super().apply(layer, x, bias)
        return _plus(super().apply(layer, x).mul_(self.ratios), bias)

    @staticmethod
    def head_weight(head: Any) -> Weight:
        return Packed(head.weight, head.weight_scale, head.weight_scale_2[0])


@register_weight_loader_v2_supported_method
class Fp8Linear(LinearMethodBase):
    """On a GPU, Marlin multiplies by the unscaled values, and the rows' scales are applied to its result."""

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)
        layer.orig_dtype = params_dtype
        shapes = modelopt.Shapes(output_partition_sizes, input_size_per_partition, params_dtype)
        scheme = modelopt.SCHEME_FOR[kFp8StaticTokenSym]
        scheme.create_weights(layer, modelopt.WEIGHT, modelopt.CkptCtx(), shapes, attributes["weight_loader"])

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.is_cuda and not isinstance(layer, ParallelLMHead):
            layer.row_scales = torch.nn.Parameter(layer.weight_scale.clone(), requires_grad=False)
            layer.weight_scale.fill_(1)
            marlin_utils_fp8.prepare_fp8_layer_for_marlin(layer, size_k_first=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.is_cpu:
            return _plus(linear(x, Fp8(layer.weight, layer.weight_scale)), bias)
        sizes = layer.output_size_per_partition, layer.input_size_per_partition
        out = marlin_utils_fp8.apply_fp8_marlin_linear(x, layer.weight, layer.weight_scale, None, *sizes, bias=None)
        return _plus(out.mul_(layer.row_scales), bias)

    @staticmethod
    def head_weight(head: Any) -> Weight:
        return Fp8(head.weight, head.weight_scale)


def register() -> None:
    """Makes vLLM use these methods, through its table for that purpose."""
    modelopt.LINEAR_METHOD_BUILDERS.update({NVFP4_ALGO: lambda *_: Nvfp4Linear(), FP8_ALGO: lambda *_: Fp8Linear()})
