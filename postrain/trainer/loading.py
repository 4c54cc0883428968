"""Loads one rank's part of the model, with room for an adapter."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.models.layout import Layout
from postrain.models.sibling_scales import factor_multipliers, unfusable
from postrain.models.weights import BaseWeights
from postrain.trainer.layers import Context
from postrain.trainer.lora import Lora
from postrain.trainer.model import build_model, load_weights
from postrain.trainer.ranks import divide, join
from postrain.trainer.routes import RoutingReplay


class LoadedModel(NamedTuple):
    """What a forward pass needs. `lora` has no values until it is filled."""

    model: Any
    lora: Lora
    routes: RoutingReplay


def load_model(
    config: Config, folder: Path, device: torch.device, rank: int, rendezvous: str, shares_experts: bool = False
) -> LoadedModel:
    """Joins the other ranks at `rendezvous`, unless this process already has, and loads the base from `folder`."""
    base = BaseWeights(folder, config.model.layers)
    architecture = base.architecture
    layout = Layout.of(config.trainer)
    if not dist.is_initialized():
        join(layout, rank, rendezvous, device)
    ranks = divide(architecture, layout, device)
    multipliers = factor_multipliers(base, ranks.experts, ranks.layers, ranks.device)
    lora = Lora(AdapterSpec(architecture, config.lora), ranks, multipliers)
    formats = {name: base.weight_format(name) for name in base.shapes}  # `base` would keep the files mapped
    dtype = getattr(torch, config.model.dtype)
    context = Context(ranks, lora, dtype, formats.__getitem__, shares_experts, unfusable(base))
    model = build_model(architecture, config, context)
    load_weights(model, base, ranks)
    return LoadedModel(model, lora, RoutingReplay(model, architecture, lora))
