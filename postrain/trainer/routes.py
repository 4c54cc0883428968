"""Makes each router use the experts that the sampler chose, and counts the tokens that each expert gets."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from postrain.compat.megatron import override_expert_choice
from postrain.models.architecture import Architecture
from postrain.trainer.lora import Lora
from postrain.trainer.packing import Pack


class RoutingReplay:
    """Routing replay for one rank's part of the model, into whose routers it hooks itself.

    Rounding can make the trainer's router prefer other experts than the sampler's did. The trainer would then compute
    the logprobs of another policy than the one that sampled. Only passes with a gradient add to `counts`, which is
    `[layers, experts + 1]`, so recomputation counts each token once.
    """

    def __init__(self, model: Any, architecture: Architecture, lora: Lora) -> None:
        self.lora = lora
        ranks = lora.ranks
        experts = architecture.experts
        # For each layer: the tokens of each expert, then the tokens for which the sampler chose otherwise.
        self.counts = torch.zeros(architecture.layers, experts.count + 1, dtype=torch.long, device=ranks.device)
        self._experts = experts
        for number, layer in zip(ranks.layers, model.decoder.layers, strict=True):
            if number in experts.layers:
                layer_routes = _LayerRoutes(self, number)
                override_expert_choice(layer.mlp.router, layer_routes.choose_experts)
                layer.register_forward_pre_hook(layer_routes.remember_pack, with_kwargs=True)

    def take_metrics(self, replayed: bool) -> dict[str, float]:
        """Returns the experts' load over all ranks since the last call. Every rank must call it."""
        dist.all_reduce(self.counts)
        counts = self.counts[sorted(self._experts.layers)].double().cpu()
        self.counts.zero_()
        loads = counts[:, :-1]
        differing = counts[:, -1]
        metrics = {"experts/load": (loads.amax(1) / loads.mean(1)).mean(), "experts/idle": (loads == 0).double().mean()}
        if replayed:
            metrics["mismatch/routes"] = differing.sum() * self._experts.top_k / loads.sum()
        return {name: value.item() for name, value in metrics.items()}


class _LayerRoutes:
    """Chooses and counts the experts of one layer."""

    pack: Pack

    def __init__(self, routes: RoutingReplay, layer: int) -> None:
        self.routes = routes
        self.layer = layer

    def remember_pack(self, _layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        """Notes which pack is passing. As a hook before the layer, it also runs when the layer is recomputed."""
        self.pack = kwargs["packed_seq_params"].pack

    def choose_experts(self, own: Tensor) -> Tensor:
        """Returns the sampler's experts if the pack has them, else the router's `own`. Both are `[tokens, top_k]`."""
        pack = self.pack
        lora = self.routes.lora
        chosen = own
        first = lora.ranks.tp_rank * len(own)  # sequence parallelism gives each rank a stretch of the pack
        real = max(0, min(len(own), pack.real_tokens - first))
        if pack.route_spans and lora.is_policy:  # the reference and the teacher choose their own
            sampled = pack.routes_in(self.layer)[first : first + real].to(own, non_blocking=True)
            chosen = torch.cat([sampled, own[real:]])
        if torch.is_grad_enabled():
            counts = self.routes.counts[self.layer]
            copies = pack.copies[first : first + len(own)]  # so that the counts do not depend on the packing
            counts.index_add_(0, chosen.flatten(), copies[:, None].expand_as(chosen).flatten())
            counts[-1] += ((chosen.sort(1)[0] != own.sort(1)[0]).any(1) * copies).sum()
        return chosen
