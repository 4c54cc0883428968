"""The base weights inside vLLM's model, for the memory audit and for a trainer that shares them."""

import re
from typing import Any

import torch

from postrain.memory.ipc import ExpertHandles, export_tensor
from postrain.models.architecture import Architecture
from postrain.nvfp4.codec import BLOCK, Fp8, Packed, Weight
from postrain.nvfp4.formats import NVFP4

# The global scales of a stack of packed experts. vLLM calls gate and up together w13, and down w2.
_EXPERT_SCALES = re.compile(r"(?P<codes>.*\blayers\.(?P<layer>\d+)\..*\.(?P<stack>w13|w2)_weight)_scale_2")


def base_weights(model: Any) -> dict[str, Weight]:
    """Returns the model's weights by name. Codes and scales make one weight, unless a kernel rearranged them."""
    weights: dict[str, Any] = dict(model.named_parameters())
    for name, codes in list(weights.items()):
        renamed = f"{name}_global_scale"  # as vLLM's kernels for dense layers have it
        scale_names = [f"{name}_scale", renamed if renamed in weights else f"{name}_scale_2"]
        if codes.dtype == torch.float8_e4m3fn and name.endswith(".weight"):
            weights[name] = Fp8(codes, weights.pop(scale_names[0]))
        if codes.dtype == torch.uint8 and all(scale in weights for scale in scale_names):
            block_scales, global_scale = (weights[scale] for scale in scale_names)
            if block_scales.shape == (*codes.shape[:-1], 2 * codes.shape[-1] // BLOCK):
                weights[name] = Packed(codes, block_scales, global_scale)
                for scale in scale_names:
                    del weights[scale]
    return weights


def export_experts(model: Any, architecture: Architecture, experts: range, twin: ExpertHandles | None) -> ExpertHandles:
    """Returns handles on the very tensors that vLLM's kernels read. `experts` are this rank's global numbers."""
    parameters = dict(model.named_parameters())
    stacks = {}
    for found in filter(None, map(_EXPERT_SCALES.fullmatch, parameters)):
        gate, _, down = (each for each in architecture.layer_projections(int(found["layer"])) if each.experts)
        name = gate.name if found["stack"] == "w13" else down.name
        tensors = [parameters[found["codes"] + suffix] for suffix in NVFP4.suffixes]
        twins = twin.stacks[name] if twin else [None] * len(tensors)
        stacks[name] = tuple(map(export_tensor, tensors, twins))
    return ExpertHandles(experts, stacks)
