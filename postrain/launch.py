"""Brings up the engines for a job: Ray, placement, the memory plan, the weights and the checks, in that order."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from postrain.checks.environment import check_sampler_imports, check_versions
from postrain.checks.memory import audit_memory, check_longest_step
from postrain.checks.serving import Served, check_serving
from postrain.cluster.builder import Builder
from postrain.cluster.engines import Engines
from postrain.cluster.group import ask
from postrain.cluster.placement import placed
from postrain.cluster.start import connected
from postrain.errors import PostrainError
from postrain.files import writing
from postrain.job import Job
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan
from postrain.tracking.console import say


@dataclass
class Loaded:
    engines: Engines
    builder: Builder
    plan: Plan
    fingerprint: str
    served: list[Served] = field(default_factory=list)
    memory_report: dict[str, Any] = field(default_factory=dict)

    def audit(self, job: Job, moment: str) -> None:
        if job.config.checks.audit:
            self.memory_report["plan"] = self.plan.as_json()
            audit_memory(job, self.engines, self.plan, self.memory_report, moment)

    def replace(self, names: Collection[str]) -> None:
        """With new actors, which have the base and no adapter."""
        empty = self.engines.placement.replace(names)
        check_versions(self.engines, empty)
        self.builder.build(empty)


def _hardware(engines: Engines) -> Hardware:
    """The smallest of the devices that the job has been given."""
    sides = [Counter(actor.place.node for actor in side) for side in (engines.trainers, engines.samplers)]
    found = engines.finish(ask(engines.actors, "hardware", max(max(side.values()) for side in sides)))
    return min(found, key=lambda hardware: (hardware.gpu_bytes, hardware.host_bytes))


def _fitting_plan(job: Job, hardware: Hardware) -> Plan:
    plan, verdict = job.model.plan(hardware)
    if plan.faults() and not job.config.memory.try_anyway:
        raise PostrainError(f"{verdict}\nTo try all the same, set memory.try_anyway=true.")
    return plan


@contextmanager
def launched(job: Job) -> Iterator[Loaded]:
    config, logs = job.config, job.folder.logs
    with writing(job.folder.path):
        logs.mkdir(parents=True, exist_ok=True)
    with (
        connected(config.cluster.address, config.devices) as environment,
        placed(config, environment, logs) as placement,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        engines = Engines(config, job.model.spec, placement)
        check_versions(engines, engines.actors)
        hardware = _hardware(engines)
        _fitting_plan(job, hardware)  # before a download of hundreds of gigabytes
        base = job.model.fetch()
        plan = _fitting_plan(job, hardware)
        builder = Builder(engines, base.folder, plan.kv_cache_bytes, Path(scratch))
        loaded = Loaded(engines, builder, plan, base.fingerprint())
        job.require_base(loaded.fingerprint)
        say(f"Loading {config.model.path} on {hardware.gpu or 'the CPU'}. The engines log to {logs}")
        builder.build(engines.actors)
        check_sampler_imports(engines)
        loaded.audit(job, "after_load")
        if config.checks.longest_step:
            check_longest_step(job, engines)
        if config.checks.serving:
            loaded.served = check_serving(job, engines)
        yield loaded
