"""The base weights inside vLLM's model, for the memory audit."""

from typing import Any

import torch

from postrain.nvfp4.codec import BLOCK, Packed, Weight


def base_weights(model: Any) -> dict[str, Weight]:
    """Returns the model's weights by name. Codes and scales make one `Packed`, unless a kernel rearranged them."""
    weights: dict[str, Any] = dict(model.named_parameters())
    for name, codes in list(weights.items()):
        scale_names = [f"{name}_scale", f"{name}_scale_2" if codes.ndim == 3 else f"{name}_global_scale"]
        if codes.dtype == torch.uint8 and all(scale in weights for scale in scale_names):
            block_scales, global_scale = (weights[scale] for scale in scale_names)
            if block_scales.shape == (*codes.shape[:-1], 2 * codes.shape[-1] // BLOCK):
                weights[name] = Packed(codes, block_scales, global_scale)
                for scale in scale_names:
                    del weights[scale]
    return weights
