"""Brings up the engines for a job: Ray, placement, the memory plan, the weights and the checks, in that order."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from postrain.cluster.builder import Builder
from postrain.cluster.calls import call_hosts
from postrain.cluster.engines import Engines
from postrain.cluster.placement import placed
from postrain.cluster.start import connected
from postrain.errors import PostrainError
from postrain.memory.hardware import Hardware
from postrain.memory.plan import Plan
from postrain.memory.share_base import shares_experts
from postrain.monitor.console import say
from postrain.orchestrator.checks.environment import check_kernel_files, check_sampler_imports, check_versions
from postrain.orchestrator.checks.memory import audit_memory, check_longest_step
from postrain.orchestrator.checks.serving import Served, check_sampler_alone, check_serving
from postrain.orchestrator.checks.stages import Stage
from postrain.orchestrator.job import Job
from postrain.support.files import writing


@dataclass
class RunningEngines:
    """Engines that have loaded the base, with what their start has found. A session keeps them for the next job."""

    engines: Engines
    builder: Builder
    plan: Plan
    fingerprint: str  # of the base's weights
    served: list[Served] = field(default_factory=list)
    memory_report: dict[str, Any] = field(default_factory=dict)

    @property
    def has_trainer(self) -> bool:
        return bool(self.engines.trainers.actors)

    @property
    def has_sampler(self) -> bool:
        return bool(self.engines.samplers.actors)

    def audit(self, job: Job, moment: str) -> None:
        """Holds each process's memory against the plan, and adds that to the run's memory.json under `moment`."""
        if job.config.checks.audit:
            self.memory_report["plan"] = self.plan.as_json()
            audit_memory(job, self.engines, self.plan, self.memory_report, moment)

    def replace(self, names: Collection[str]) -> None:
        """Replaces these actors, and the rest of their process groups, by ones with the base and no adapter."""
        empty = self.engines.placement.replace(names)
        check_versions(self.engines, empty)
        self.builder.build(empty)


def _hardware(engines: Engines) -> Hardware:
    """Returns the smallest of the devices that the job has been given."""
    sides = [Counter(actor.place.node for actor in side.actors) for side in (engines.trainers, engines.samplers)]
    devices_per_node = max(count for side in sides for count in side.values())
    found = engines.wait.finish(call_hosts(engines.actors, lambda host: host.hardware(devices_per_node)))
    return min(found, key=lambda hardware: (hardware.gpu_bytes, hardware.host_bytes))


def _fitting_plan(job: Job, hardware: Hardware) -> tuple[Plan, str]:
    plan, verdict = job.model.plan(hardware)
    if plan.faults() and not job.config.memory.try_anyway:
        raise PostrainError(f"{verdict}\nTo try all the same, set memory.try_anyway=true.")
    return plan, verdict


@contextmanager
def launched(job: Job, passed: Callable[[Stage, Any], None] = lambda *_: None) -> Iterator[RunningEngines]:
    """Starts and checks the engines, and stops them after the block. `passed` gets each stage, and what it found."""
    has_trainer = job.model.config.trainer.workers > 0
    config = job.config if has_trainer and job.config.generates else job.model.config
    logs = job.folder.logs
    with writing(job.folder.path):
        logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        environment = stack.enter_context(connected(config.cluster.address, config.devices))
        passed(Stage.RAY, None)
        placement = stack.enter_context(placed(config, environment, logs))
        passed(Stage.PLACEMENT, placement.actors)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        engines = Engines(config, job.model.spec, placement)
        check_versions(engines, engines.actors)
        passed(Stage.VERSIONS, None)
        passed(Stage.KERNELS, check_kernel_files(engines, job.model.architecture))
        hardware = _hardware(engines)
        if notice := job.model.fall_back_to_tp(hardware):
            say(notice)
            job.use_sampler_layout(job.model.config.rollout)
        _, verdict = _fitting_plan(job, hardware)  # before a download of hundreds of gigabytes
        passed(Stage.PLAN, verdict)
        base = job.model.fetch()
        plan, _ = _fitting_plan(job, hardware)
        shares = shares_experts(config, base.architecture, base.weight_format)
        builder = Builder(engines, base.folder, plan, Path(scratch), shares)
        running = RunningEngines(engines, builder, plan, base.fingerprint())
        job.require_base(running.fingerprint)
        passed(Stage.WEIGHTS, base.folder)
        say(f"Loading {config.model.path} on {hardware.gpu or 'the CPU'}. The engines log to {logs}")
        job.task.reward.start_workers()  # so that the engines will not wait for their imports
        builder.build(engines.actors)
        passed(Stage.ENGINES, None)
        check_sampler_imports(engines)
        passed(Stage.IMPORTS, None)
        if config.checks.audit:
            running.audit(job, "after_load")
            passed(Stage.AUDIT, running.memory_report["after_load"])
        if config.checks.longest_step:
            check_longest_step(job, engines)
            passed(Stage.LONGEST_STEP, None)
        if config.checks.serving and not has_trainer:
            check_sampler_alone(job, engines)
        elif config.checks.serving:
            running.served = check_serving(job, engines)
            passed(Stage.SERVING, running.served)
        yield running
