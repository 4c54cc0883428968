"""Makes each router use the experts that the sampler chose, and counts the tokens that each expert gets."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from postrain.models.architecture import Architecture
from postrain.trainer.lora import Lora
from postrain.trainer.packing import Pack


class Routes:
    """The counts for one rank. Only passes with a gradient count, so recomputation counts each token once."""

    def __init__(self, model: Any, architecture: Architecture, lora: Lora) -> None:
        self.lora = lora
        ranks = lora.ranks
        experts = architecture.experts
        # For each layer: the tokens of each expert, then the tokens for which the sampler chose otherwise.
        self.counts = torch.zeros(architecture.layers, experts.count + 1, dtype=torch.long, device=ranks.device)
        self._experts = experts
        for number, layer in zip(ranks.layers, model.decoder.layers, strict=True):
            if number in experts.layers:
                layer.mlp.router.router_replay = router = _Router(self, number)
                layer.register_forward_pre_hook(router.meet_pack, with_kwargs=True)

    def take_metrics(self, replayed: bool) -> dict[str, float]:
        """Over all ranks, since the last call."""
        dist.all_reduce(self.counts)
        counts = self.counts[sorted(self._experts.layers)].double().cpu()
        self.counts.zero_()
        loads = counts[:, :-1]
        differing = counts[:, -1]
        metrics = {"experts/load": (loads.amax(1) / loads.mean(1)).mean(), "experts/idle": (loads == 0).double().mean()}
        if replayed:
            metrics["mismatch/routes"] = differing.sum() * self._experts.top_k / loads.sum()
        return {name: value.item() for name, value in metrics.items()}


class _Router:
    """Stands in for Megatron's `RouterReplay`, whose queue of indices assumes one order of passes."""

    pack: Pack

    def __init__(self, routes: Routes, layer: int) -> None:
        self.routes = routes
        self.layer = layer

    def meet_pack(self, _layer: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        self.pack = kwargs["packed_seq_params"].pack

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: Any, top_groups: Any, choose: Callable[..., tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        pack = self.pack
        lora = self.routes.lora
        own = chosen = choose(scores, top_k, num_groups=groups, group_topk=top_groups)[1]
        first = lora.ranks.tp_rank * len(scores)  # sequence parallelism gives each rank a stretch of the pack
        real = max(0, min(len(scores), pack.real_tokens - first))
        if pack.routes is not None and lora.enabled:  # the KL reference is the base with its own routes
            sampled = pack.routes[first : first + real, self.layer].to(own, non_blocking=True)
            chosen = torch.cat([sampled, own[real:]])
        if torch.is_grad_enabled():
            counts = self.routes.counts[self.layer]
            used = chosen[:real].flatten()
            counts.index_add_(0, used, torch.ones_like(used))
            counts[-1] += (chosen.sort(1)[0] != own.sort(1)[0]).any(1).sum()
        return scores.gather(1, chosen), chosen
