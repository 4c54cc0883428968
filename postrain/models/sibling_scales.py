"""Makes NVFP4 experts whose gate and up have different global scales fit kernels that take one scale for both.

An expert computes `down(silu(gate(x)) * up(x))`, which is linear in up. So up takes gate's scale, and the ratio of its
own to that one moves into down's scale. The adapter follows: up's B is divided by the ratio, and down's A multiplied.
No code or block scale changes, and both engines do the same, so they can still share the experts.
"""

from dataclasses import replace

import torch
from torch import Tensor

from postrain.models.projection import GATED_MLP, Projection
from postrain.models.weights import BaseWeights
from postrain.nvfp4.checkpoint import ALL
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.formats import NVFP4

_GATE, _UP, _DOWN = GATED_MLP


def _shared_scale(base: BaseWeights, experts: Projection, expert: int) -> tuple[Tensor, Tensor]:
    """Returns the global scale that an expert's gate and up get, and the ratio of up's own to it."""
    gate, up = (base.global_scale(f"{experts.parent}.{expert}.{leaf}.weight") for leaf in (_GATE, _UP))
    if gate == 0 or up == 0:  # an all-zero matrix, which fits any scale
        return torch.maximum(gate, up), torch.ones(())
    return gate, up / gate


def read_for_engine(
    base: BaseWeights, projection: Projection, expert: int, rows: slice = ALL, columns: slice = ALL
) -> Weight:
    """Does what `BaseWeights.read` does, and gives a routed expert the scales that the engines hold."""
    weight = base.read(projection.weight_name(expert), rows, columns)
    if not (projection.experts and isinstance(weight, Packed)):
        return weight
    shared, ratio = _shared_scale(base, projection, expert)
    if projection.leaf == _DOWN:
        return replace(weight, global_scale=weight.global_scale * ratio)
    if weight.global_scale == 0 and shared != 0:
        weight = replace(weight, codes=torch.zeros_like(weight.codes))
    return replace(weight, global_scale=shared)


def factor_multipliers(base: BaseWeights, experts: range, layers: range, device: torch.device) -> dict[str, Tensor]:
    """Returns `[experts, 1, 1]` multipliers for the adapter's factors, by name. Most checkpoints need none."""
    multipliers = {}
    for layer in layers:
        routed = [each for each in base.architecture.layer_projections(layer) if each.experts]
        if routed and base.weight_format(routed[0].weight_name()) is NVFP4:
            _, up, down = routed
            ratios = torch.stack([_shared_scale(base, up, expert)[1] for expert in experts])[:, None, None]
            if (ratios != 1).any():
                multipliers[f"{up.name}.lora_B"] = (1 / ratios).to(device)
                multipliers[f"{down.name}.lora_A"] = ratios.to(device)
    return multipliers


def unfusable(base: BaseWeights) -> frozenset[str]:
    """Returns the names of the dense NVFP4 projections whose global scale is not that of all their siblings."""
    names: set[str] = set()
    for siblings in base.architecture.siblings():
        if not siblings[0].experts and base.weight_format(siblings[0].weight_name()) is NVFP4:
            scales = {base.global_scale(each.weight_name()).item() for each in siblings}
            names.update(each.name for each in siblings if len(scales) > 1)
    return frozenset(names)
