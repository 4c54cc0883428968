"""This rank's part of the adapter, as float32 master weights under their global names.

There is no 16-bit copy to fall out of step: each product rounds the master weight as it uses it. Only per-expert
factors are split, by expert. The others are small, so every rank of a stage holds them whole and uses its slice.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from postrain.adapter.spec import AdapterSpec, Factor, Probe, Shard
from postrain.models.projection import Projection
from postrain.nvfp4.adapted import Factors
from postrain.store.frozen_adapters import REFERENCE
from postrain.trainer.ranks import Ranks


class Lora:
    """The trainable parameters of one trainer rank.

    `parameters` has each factor of this rank's layers by name: A as `[experts, rank, in]` and B as
    `[experts, out, rank]`, where `experts` counts this rank's own, or is 1. The frozen layers call `slices`.
    `multipliers` are those of `sibling_scales.factor_multipliers`. `frozen` has other adapters on the same base by
    their role, which is `REFERENCE` or `TEACHER`.
    """

    def __init__(self, spec: AdapterSpec, ranks: Ranks, multipliers: Mapping[str, Tensor] | None = None) -> None:
        self.multipliers = multipliers or {}
        self.spec = spec
        self.ranks = ranks
        self.frozen: dict[str, dict[str, Tensor]] = {}
        self._stand_in: Mapping[str, Tensor] | None = None
        self.factors = spec.factors_of(ranks.layers)
        self.parameters = {
            name: nn.Parameter(
                torch.empty(len(ranks.experts) if factor.per_expert else 1, *factor.shape[1:], device=ranks.device)
            )
            for name, factor in self.factors.items()
        }

    @torch.no_grad()
    def fill(self, value_of: Callable[[Factor, range], Tensor]) -> None:
        """Sets each factor to `value_of(factor, experts)`, given the global numbers of this rank's experts."""
        for name, parameter in self.parameters.items():
            parameter.copy_(value_of(self.factors[name], self.ranks.experts))

    def shard(self, layers: range, probe: Probe | None = None) -> Shard:
        """Returns what this rank owns of these layers' factors, uncopied, or of a probe in their place."""
        wanted = self.spec.factors_of(layers)
        tensors = {
            name: self._probe_value(name, probe) if probe else self.parameters[name].detach()
            for name, factor in self.factors.items()
            if name in wanted and self.ranks.owns(factor.per_expert)
        }
        return Shard(tensors, self.ranks.experts.start)

    def _probe_value(self, name: str, probe: Probe) -> Tensor:
        target, size = probe
        factor = self.factors[name]
        value = torch.zeros_like(self.parameters[name])
        if factor.projection.target == target:
            value.copy_(factor.probe_value(self.ranks.experts, size / self.spec.scale))
        return value

    def freeze(self, role: str, spec: AdapterSpec, value_of: Callable[[Factor], Tensor]) -> None:
        """Keeps this rank's part of another adapter. It may have any rank and targets."""
        rescale = {"A": 1.0, "B": spec.scale / self.spec.scale}  # the layers apply the trained adapter's scale
        self.frozen[role] = {
            name: value_of(factor).to(self.ranks.device, torch.float32) * rescale[factor.side]
            for name, factor in spec.factors_of(self.ranks.layers).items()
        }

    @property
    def is_policy(self) -> bool:
        return self._stand_in is None

    @contextmanager
    def acting_as(self, role: str) -> Iterator[None]:
        """Puts a frozen adapter in the trained one's place within the block. A reference without one is the base."""
        self._stand_in = self.frozen.get(role, {}) if role == REFERENCE else self.frozen[role]
        try:
            yield
        finally:
            self._stand_in = None

    @contextmanager
    def probing(self, probe: Probe | None) -> Iterator[None]:
        """Puts a probe in the trained adapter's place within the block. With None, it changes nothing."""
        trained = self.parameters
        if probe:
            probed = [name for name, factor in self.factors.items() if factor.projection.target == probe[0]]
            self.parameters = {name: nn.Parameter(self._probe_value(name, probe), False) for name in probed}
        try:
            yield
        finally:
            self.parameters = trained

    def slices(self, projection: Projection, rows: slice, columns: slice) -> Factors | None:
        """Returns A and B for these rows and columns of a projection, or None if it has no adapter at the moment."""
        names = [f"{projection.name}.lora_{side}" for side in "AB"]
        adapter = self.parameters if self._stand_in is None else self._stand_in
        if names[0] not in adapter:
            return None
        a, b = (self._as_applied(name, adapter[name]) for name in names)
        return a[:, :, columns], b[:, rows]

    def _as_applied(self, name: str, factor: Tensor) -> Tensor:
        return factor * self.multipliers[name] if name in self.multipliers else factor
