"""Says in a line or a few what a stage of the launch has found."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from postrain.cluster.calls import Actor
from postrain.cluster.faults import is_trainer
from postrain.memory.audit import SHARED
from postrain.memory.hardware import GB
from postrain.orchestrator.checks.serving import Served
from postrain.orchestrator.checks.stages import Stage
from postrain.orchestrator.job import Job


def _nodes(actors: Sequence[Actor[Any]]) -> str:
    by_address = defaultdict(list)
    for actor in actors:
        by_address[actor.place.address].append(actor)
    lines = []
    for address, there in by_address.items():
        trainers = sum(is_trainer(actor.name) for actor in there)
        gpus = sorted({actor.place.gpu for actor in there if actor.place.gpu is not None})
        devices = f"GPU {', '.join(map(str, gpus))}" if gpus else "the CPU"
        lines.append(f"{trainers} trainer and {len(there) - trainers} sampler ranks on {devices} of {address}")
    return "\n".join(lines)


def _fullest(audits: dict[str, dict[str, Any]]) -> str:
    lines = []
    for trainers in (True, False):
        if not (side := [name for name in audits if is_trainer(name) == trainers]):
            continue
        name = max(side, key=lambda name: audits[name]["base_bytes"] / audits[name]["planned_base_bytes"])
        held = audits[name]["base_bytes"]
        planned = audits[name]["planned_base_bytes"]
        lines.append(f"{name} holds {held / GB:.3g} GB of base weights, {held / planned:.1%} of the plan")
        if shared := audits[name]["bytes"].get(SHARED):
            lines[-1] += f", and uses {shared / GB:.3g} GB of the sampler's experts"
    return "\n".join(lines)


def _shares(served: Sequence[Served]) -> str:
    by_target = defaultdict(list)
    for each in served:
        by_target[each.target].append(f"{each.share:.0%} of {each.effect:.2g} in {each.phase}")
    lines = (f"  {target}: {', '.join(shares)}" for target, shares in by_target.items())
    return "\n".join(["the sampler shows this much of how far a probe adapter moves the trainer's logprobs", *lines])


def finding(job: Job, stage: Stage, found: Any) -> str:
    """`found` is what `launched` reports with the stage."""
    config = job.config
    match stage:
        case Stage.RAY:
            return f"joined {config.cluster.address}" if config.cluster.address else "a private one, on loopback"
        case Stage.PLACEMENT:
            return _nodes(found)
        case Stage.VERSIONS:
            return "the same in every process"
        case Stage.KERNELS:
            return "\n".join(found) or "none that this model needs is missing"
        case Stage.PLAN | Stage.WEIGHTS:
            return str(found)
        case Stage.ENGINES:
            return "Megatron-Core and vLLM have loaded the model"
        case Stage.IMPORTS:
            return "no package that is for training only"
        case Stage.AUDIT:
            return _fullest(found)
        case Stage.LONGEST_STEP:
            return f"gradients for sequences of {config.rollout.max_length} tokens fit"
        case _:
            return _shares(found)
