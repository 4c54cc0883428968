"""Holds the processes' real memory against the plan."""

from typing import Any

from postrain.cluster.engines import Engines
from postrain.memory.plan import Plan, base_bytes
from postrain.orchestrator.checks.text import as_sample, natural_text
from postrain.orchestrator.job import Job
from postrain.support.files import write_json


def audit_memory(job: Job, engines: Engines, plan: Plan, report: dict[str, Any], moment: str) -> None:
    """Adds every actor's memory to `report` and writes that.

    Raises if one holds more of the base than planned, or if ranks that should share their experts do not.
    """
    trainers, samplers = engines.audit()
    per_stage = len(engines.trainers.actors) // len(plan.stages)
    planned = [base_bytes(stage) for stage in plan.stages for _ in range(per_stage)]
    planned += [base_bytes(plan.rollout)] * len(engines.samplers.actors)
    rows = list(zip(engines.actors, trainers + samplers, planned, strict=True))
    report[moment] = {
        actor.name: {
            "base_bytes": audit.base_bytes,
            "planned_base_bytes": size,
            "bytes": audit.bytes,
            "copies": audit.copies,
        }
        for actor, audit, size in rows
    }
    write_json(job.folder.memory, report)
    for rank, (trainer, sampler) in enumerate(zip(trainers, samplers, strict=False)):
        trainer.require_mapped_from(sampler, engines.trainers.actors[rank].name, engines.samplers.actors[rank].name)
    for actor, audit, size in rows:
        audit.require_within(size, actor.name)


def check_longest_step(job: Job, engines: Engines) -> None:
    """Computes the gradients of the fullest micro-batches that the run can meet, and applies nothing."""
    rollout = job.config.rollout
    trainer = job.config.trainer
    replicas = trainer.workers // (trainer.tp * trainer.pp)
    count = -(-trainer.micro_batch_tokens // rollout.max_length)
    length = max(rollout.max_length, trainer.micro_batch_tokens)
    lengths = [rollout.max_length] * (length // rollout.max_length) + [length % rollout.max_length + 1]
    ids = natural_text(job, rollout.max_length)
    samples = []
    for shift, size in enumerate([size for size in lengths[:count] if size > 1] * replicas * trainer.pp):
        own = (ids[shift:] + ids[:shift])[:size]  # or the samples would share their prompt
        samples.append(as_sample(own, max(1, size - rollout.max_tokens)))
    with engines.training():
        job.objective.reset(engines.trainers, job.config)
        engines.trainers.compute_gradients(samples[: rollout.prompts_per_step * rollout.group_size])
