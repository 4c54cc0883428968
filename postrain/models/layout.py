"""Which parallel layouts a model allows, and where its pipeline stages begin."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise, product

from postrain.config import Config, RolloutConfig, TrainerConfig, as_overrides
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.nvfp4.codec import BLOCK


@dataclass(frozen=True)
class Layout:
    """How the trainer's workers share a model.

    The layers are divided into `pp` pipeline stages. Within a stage, attention is split `tp` ways and the experts `ep`
    ways, over the same workers.
    """

    workers: int
    tp: int
    ep: int
    pp: int

    @classmethod
    def of(cls, config: TrainerConfig) -> "Layout":
        return cls(config.workers, config.tp, config.ep, config.pp)

    def overrides(self) -> str:
        return f"trainer.workers={self.workers} trainer.tp={self.tp} trainer.ep={self.ep} trainer.pp={self.pp}"


def _stage_starts(architecture: Architecture) -> list[int]:
    return [layer for layer in range(architecture.layers) if architecture.attention.can_start_stage(layer)]


def pipeline_stages(architecture: Architecture, pp: int) -> list[range]:
    """Returns the layers of each stage, divided as evenly as the model allows."""
    allowed = _stage_starts(architecture)
    starts = [0]
    for stage in range(1, pp):
        left = [i for i in allowed[: len(allowed) - (pp - 1 - stage)] if i > starts[-1]]
        ideal = stage * architecture.layers / pp
        starts.append(min((abs(i - ideal), i) for i in left)[1])
    return [range(start, stop) for start, stop in pairwise([*starts, architecture.layers])]


def tensor_parallel_fault(architecture: Architecture, tp: int) -> str | None:
    """Says why neither engine can split the model `tp` ways, or returns None."""
    attention = architecture.attention
    experts = architecture.experts
    if attention.heads % tp:
        return f"{tp} does not divide the {attention.heads} attention heads"
    dense = architecture.dense_width if len(experts.layers) < architecture.layers else 0
    for width in (attention.output_width, dense, experts.shared_width):
        if tp > 1 and width % (tp * BLOCK):
            return f"a width of {width} does not split {tp} ways into whole blocks of {BLOCK}"
    return None


def divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def layout_fault(architecture: Architecture, layout: Layout) -> str | None:
    """Says why the trainer cannot use this layout, or returns None."""
    for key, size in (("tp", layout.tp), ("ep", layout.ep)):
        if layout.workers % (size * layout.pp):
            return f"trainer.workers must be a multiple of trainer.{key} x trainer.pp = {size * layout.pp}"
    if architecture.experts.count % layout.ep:
        return f"trainer.ep must divide the {architecture.experts.count} experts"
    if layout.pp > (starts := len(_stage_starts(architecture))):
        return f"only {starts} of the model's layers can start a pipeline stage"
    return architecture.attention.trainer_tp_fault(layout.tp) or tensor_parallel_fault(architecture, layout.tp)


def nearest_layouts(architecture: Architecture, wanted: Layout) -> list[Layout]:
    """Returns the three valid layouts that differ least from `wanted`."""

    def distance(layout: Layout) -> float:
        pairs = zip(vars(layout).values(), vars(wanted).values(), strict=True)
        return sum((ours != theirs) + abs(math.log2(ours / theirs)) for ours, theirs in pairs)

    counts = {wanted.workers, wanted.pp * math.lcm(wanted.tp, wanted.ep), *(2**i for i in range(9))}
    layouts = [Layout(workers, *sizes) for workers in sorted(counts) for sizes in product(divisors(workers), repeat=3)]
    found: list[Layout] = []
    for layout in sorted(layouts, key=distance):
        if len(found) < 3 and layout_fault(architecture, layout) is None:
            found.append(layout)
    return found


def rollout_fault(architecture: Architecture, rollout: RolloutConfig) -> str | None:
    """Says why the sampler cannot use its layout, or returns None."""
    experts = architecture.experts
    tp = rollout.tp
    if fault := architecture.attention.rollout_tp_fault(tp):
        return fault
    if experts.count % rollout.ep:
        return f"{rollout.ep} does not divide the {experts.count} experts"
    if rollout.ep == 1 and experts.width % (tp * BLOCK):
        return f"the experts' width of {experts.width} does not split {tp} ways into whole blocks of {BLOCK}"
    return tensor_parallel_fault(architecture, tp)


def _nearest_rollouts(architecture: Architecture, wanted: RolloutConfig) -> list[RolloutConfig]:
    """Returns the sampler's three valid layouts that differ least from `wanted`. Only one with `dp` gets another."""

    def distance(rollout: RolloutConfig) -> float:
        return abs(math.log2(rollout.tp / wanted.tp)) + abs(math.log2(rollout.dp / wanted.dp))

    others = [
        replace(wanted, tp=tp, dp=dp, expert_parallel=split)
        for tp in range(1, 2 * wanted.tp + 1)
        for dp in (range(1, 2 * wanted.dp + 1) if wanted.dp > 1 else [1])
        for split in ([True] if dp > 1 else [True, False])
    ]
    return [other for other in sorted(others, key=distance) if not rollout_fault(architecture, other)][:3]


def _rollout_overrides(rollout: RolloutConfig) -> str:
    return as_overrides({f"rollout.{key}": getattr(rollout, key) for key in ("tp", "dp", "expert_parallel")})


def check_layouts(architecture: Architecture, config: Config) -> None:
    """Refuses a layout that either engine cannot use, and names the nearest ones that work."""
    layout = Layout.of(config.trainer)
    rollout = config.rollout
    if fault := layout_fault(architecture, layout):
        nearest = "".join(f"\n  {other.overrides()}" for other in nearest_layouts(architecture, layout))
        raise PostrainError(f"{layout.overrides()} is impossible: {fault}. The nearest layouts that work:{nearest}")
    if rollout.workers and (fault := rollout_fault(architecture, rollout)):
        nearest = "".join(f"\n  {_rollout_overrides(other)}" for other in _nearest_rollouts(architecture, rollout))
        asked = f"rollout.tp={rollout.tp}" + (f" rollout.dp={rollout.dp}" if rollout.dp > 1 else "")
        raise PostrainError(f"{asked} is impossible: {fault}. The nearest layouts that work:{nearest}")


def rehearsal_layers(architecture: Architecture, pp: int) -> int:
    """Returns how many layers a rehearsal needs: two with experts, each kind of attention, and a start per stage."""
    last = max(sorted(architecture.experts.layers)[:2][-1], _stage_starts(architecture)[:pp][-1])
    return max(last + 1, architecture.attention.fewest_layers())
