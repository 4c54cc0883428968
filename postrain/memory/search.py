"""Searches the parallel layouts of both engines for the fastest one that fits."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from postrain.config import Config, RolloutConfig, TrainerConfig, value_of
from postrain.memory.footprint import PACKED, ModelFootprint
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan, plan_of
from postrain.memory.step_time import StepTime, step_time, update_seconds
from postrain.models.layout import Layout, divisors, layout_fault, rollout_fault

TIE = 0.2  # about the width of the range that a trace gives for an update's time
LAYOUT_KEYS = (
    "trainer.workers",
    "trainer.tp",
    "trainer.ep",
    "trainer.pp",
    "trainer.micro_batch_tokens",
    "trainer.recompute",
    "rollout.workers",
    "rollout.tp",
    "rollout.dp",
    "rollout.expert_parallel",
    "rollout.batch_tokens",
    "rollout.kv_cache_gb",
    "cluster.colocate",
    "cluster.offload",
    "cluster.address",
)
_MOST_DEVICES = 64  # that `smallest_cluster` tries
_REPLICA_BATCH_TOKENS = 8192  # the experts' workspace grows with the tokens of all DP ranks together
_LEAST_BATCH_TOKENS = 1024


def needed_changes(wanted: dict[str, Any], config: Config) -> dict[str, Any]:
    """Returns those of the `wanted` settings that a command for `config` must add."""
    keys = {key for key, value in wanted.items() if value != value_of(config, key)}
    has_fallen_back = config.rollout.preset_dp and config.rollout.tp > 1  # so the command's tp is not the config's
    if keys and has_fallen_back and "rollout.tp" in wanted:
        keys.add("rollout.tp")
    if "rollout.tp" in keys:  # in the GLM recipes, setting tp also changes the defaults of these
        keys |= {"rollout.dp", "rollout.batch_tokens"}
    return {key: value for key, value in wanted.items() if key in keys}


@dataclass(frozen=True)
class Proposal:
    """A layout that fits: the run's config with that layout, its plan and its estimated time.

    `lowest_estimate` is a layout with a smaller `trainer.tp` and larger activations, if one is faster on paper.
    """

    config: Config
    plan: Plan
    time: StepTime
    lowest_estimate: "Proposal | None" = None

    def changes_from(self, config: Config) -> dict[str, Any]:
        """Returns the settings that give `config` this layout."""
        return needed_changes({key: value_of(self.config, key) for key in LAYOUT_KEYS}, config)


class _Side[Settings](NamedTuple):
    """One engine's layout, with the time that it takes on devices of its own, which is the least that it can take."""

    settings: Settings
    devices: int
    seconds: float
    least_bytes: int  # on a GPU during the update


class _Candidate(NamedTuple):
    least_s: float
    devices: int
    trainer: TrainerConfig
    rollout: RolloutConfig
    colocate: bool


def fastest_layout(model: ModelFootprint, hardware: Hardware, devices: int) -> Proposal | None:
    """Returns the fastest layout that fits on at most `devices` GPUs, or None.

    Among those within `TIE` of the lowest estimate, it keeps to those with the largest `trainer.tp`. They have the
    smallest activations, which are the least certain part of a plan and cannot shrink at run time.

    The batch, the lengths and the adapter never change. The engines stay apart if the config says so, and its packs
    and recomputation stay unless nothing fits with them.
    """
    return _if_host_fits(_search(model, hardware, devices), hardware)


def smallest_cluster(model: ModelFootprint, hardware: Hardware) -> Proposal | None:
    """Doubles the number of GPUs until a layout fits, whatever `memory.gpus` allows, and returns the fastest there."""
    unlimited = replace(hardware, gpus=None)
    found = (_search(model, unlimited, devices) for devices in _powers_of_two(_MOST_DEVICES))
    return _if_host_fits(next(filter(None, found), None), unlimited)


def _if_host_fits(proposal: Proposal | None, hardware: Hardware) -> Proposal | None:
    if proposal is None or (plan := replace(proposal.plan, hardware=hardware)).faults():
        return None
    return replace(proposal, plan=plan)


def _search(model: ModelFootprint, hardware: Hardware, devices: int) -> Proposal | None:
    """Ignores the host's memory, which hardly depends on the layout."""
    hardware = replace(hardware, host_bytes=None, gpus=None)
    trainer = model.config.trainer
    shortest_pack = min(trainer.micro_batch_tokens, model.config.rollout.max_length)
    frugal = replace(trainer, recompute=True, micro_batch_tokens=shortest_pack)
    rollouts = list(_rollouts(model, hardware, devices))
    for settings in [trainer] if frugal == trainer else [trainer, frugal]:
        pairs = product(_trainers(model, hardware, devices, settings), rollouts) if rollouts else ()
        candidates = [each for pair in pairs for each in _placements(model, hardware, *pair) if each.devices <= devices]
        if fastest := _fastest(model, hardware, candidates, math.inf):
            limit = (1 + TIE) * fastest.time.step_s
            for tp in reversed(_powers_of_two(hardware.devices_per_node)):
                if tied := _fastest(model, hardware, [each for each in candidates if each.trainer.tp == tp], limit):
                    return replace(tied, lowest_estimate=fastest if fastest.time.step_s < tied.time.step_s else None)
    return None


def _placements(
    model: ModelFootprint, hardware: Hardware, trainer: _Side[TrainerConfig], rollout: _Side[RolloutConfig]
) -> Iterator[_Candidate]:
    """Yields the two sides on the same devices, unless that plainly cannot fit, and on separate ones."""
    config = model.config
    least = StepTime(rollout.seconds, trainer.seconds, config.rollout.max_staleness > 0).step_s
    experts = model.routed_experts(range(model.architecture.layers), trainer.settings.ep)[PACKED]
    most_shared = experts if trainer.settings.ep >= rollout.settings.ep else 0
    if config.cluster.colocate and trainer.least_bytes + rollout.least_bytes - most_shared <= hardware.gpu_bytes:
        yield _Candidate(least, max(trainer.devices, rollout.devices), trainer.settings, rollout.settings, True)
    if not config.cluster.share_base:
        yield _Candidate(least, trainer.devices + rollout.devices, trainer.settings, rollout.settings, False)


def _fastest(
    model: ModelFootprint, hardware: Hardware, candidates: Iterable[_Candidate], limit_s: float
) -> Proposal | None:
    """Returns the fastest candidate that fits and takes less than `limit_s`. It plans only those that could be it."""
    best = None
    for candidate in sorted(candidates, key=lambda each: (each.least_s, each.devices)):
        if candidate.least_s >= limit_s:
            break
        other = _laid_out(model, candidate.trainer, candidate.rollout, candidate.colocate)
        if model.config.cluster.share_base and not other.shares_experts:
            continue
        plan = plan_of(other, hardware)
        if not plan.faults() and (time := step_time(other, plan)).step_s < limit_s:
            if plan.devices > hardware.devices_per_node:  # a run's private Ray has one node
                other.config.cluster.address = other.config.cluster.address or "auto"
            best = Proposal(other.config, plan, time)
            limit_s = time.step_s
    return best


def _laid_out(model: ModelFootprint, trainer: TrainerConfig, rollout: RolloutConfig, colocate: bool) -> ModelFootprint:
    cluster = replace(model.config.cluster, colocate=colocate, offload=False)
    return model.with_layout(replace(model.config, trainer=trainer, rollout=rollout, cluster=cluster))


def _powers_of_two(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def _rank_counts(hardware: Hardware, devices: int) -> list[int]:
    """Returns the numbers of ranks that are worth trying for an engine: parts of a node, and whole nodes."""
    node = hardware.devices_per_node
    return sorted({*_powers_of_two(devices), *range(node, devices + 1, node), devices})


def _trainers(
    model: ModelFootprint, hardware: Hardware, devices: int, settings: TrainerConfig
) -> Iterator[_Side[TrainerConfig]]:
    """Yields the valid layouts that fit by themselves. Tensor parallelism stays in a node, and stages are nodes."""
    architecture = model.architecture
    node = hardware.devices_per_node
    for workers in _rank_counts(hardware, devices):
        for pp in sorted({1, max(1, workers // node)}):
            for tp, ep in product(_powers_of_two(min(node, workers)), divisors(workers // pp)):
                if layout_fault(architecture, Layout(workers, tp, ep, pp)):
                    continue
                trainer = replace(settings, workers=workers, tp=tp, ep=ep, pp=pp)
                alone = _laid_out(model, trainer, model.config.rollout, colocate=False)
                if (peak := plan_of(alone, hardware).trainer["train"].total()) <= hardware.gpu_bytes:
                    yield _Side(trainer, workers, update_seconds(alone, hardware), peak)


def _rollouts(model: ModelFootprint, hardware: Hardware, devices: int) -> Iterator[_Side[RolloutConfig]]:
    """Yields the valid layouts that fit by themselves, and in which every DP rank gets a group."""
    settings = model.config.rollout
    if not settings.workers:  # as in SFT
        yield _Side(settings, 0, 0.0, 0)
        return
    for total in _rank_counts(hardware, devices):
        for tp, dp in product(_powers_of_two(min(hardware.devices_per_node, total)), divisors(total)):
            if total % (tp * dp) or total // tp > settings.prompts_per_step:
                continue
            rollout = replace(
                settings,
                workers=total // (tp * dp),
                tp=tp,
                dp=dp,
                expert_parallel=tp * dp > 1,
                batch_tokens=max(_REPLICA_BATCH_TOKENS // dp, _LEAST_BATCH_TOKENS, settings.max_sequences),
                kv_cache_gb=None,
            )
            if rollout_fault(model.architecture, rollout):
                continue
            alone = _laid_out(model, model.config.trainer, rollout, colocate=False)
            plan = plan_of(alone, hardware)
            if plan.rollout["rollout"].total() <= hardware.gpu_bytes:
                idle = plan.rollout["save"].total() - plan.kv_cache_bytes
                yield _Side(rollout, total, step_time(alone, plan).sampling_s, idle)
