"""Trains one job after another, on the same engines where they fit."""

from contextlib import ExitStack, closing
from typing import Any, Self

from postrain.cluster.faults import ActorCrashed, ActorLost, given_up
from postrain.config import Config, flattened
from postrain.guard.actions import GuardStop, has_open_alarm
from postrain.hydra_config import checked
from postrain.monitor.console import say
from postrain.monitor.wandb_log import WandbLog
from postrain.orchestrator.deadline import Deadline
from postrain.orchestrator.job import Job
from postrain.orchestrator.resume import changes_since
from postrain.orchestrator.startup import RunningEngines, launched
from postrain.orchestrator.supervisor import Supervisor
from postrain.store.checkpoints import remove_checkpoint
from postrain.store.events import read_events
from postrain.store.frozen_adapters import REFERENCE
from postrain.store.run_folder import folder_of

# Settings that loaded engines, their memory plan and their checks do not depend on.
_FREE_SECTIONS = ("run", "optim", "algo", "guard", "wandb", "checkpoint", "data", "reward", "judge", "teacher", "env")
_FREE_KEYS = (
    "lora.init_from",
    "cluster.restarts",
    "eval.every",
    "eval.generate",
    "eval.temperature",
    "rollout.temperature",
    "rollout.top_p",
    "rollout.max_staleness",
    "rollout.carry_over_steps",
)


def _engine_settings(config: Config) -> dict[str, Any]:
    sections = {key: value for key, value in flattened(config).items() if key.split(".")[0] not in _FREE_SECTIONS}
    return {key: value for key, value in sections.items() if key not in _FREE_KEYS} | {
        "routes": config.algo.routing_replay,
        "eval.size": max(config.eval.size, config.rollout.prompts_per_step * config.rollout.group_size),
    }


def _frozen_adapters(config: Config) -> set[str | None]:
    return {config.teacher.adapter, REFERENCE if config.algo.kl.pulls_to_start else None} - {None}


def _suffice(running: RunningEngines, job: Job, needs_trainer: bool) -> bool:
    """Whether the engines have the sides that a job needs. On a GPU, the KV cache must also have left it room."""
    if running.plan.hardware.gpu and _frozen_adapters(job.config) - _frozen_adapters(running.engines.config):
        return False
    return (running.has_trainer or not needs_trainer) and (running.has_sampler or not job.config.generates)


def _comparable_steps(job: Job) -> list[dict[str, Any]]:
    """Returns the run's metrics so far, unless a setting has changed, which may have made its steps shorter."""
    if not job.start.resume or changes_since(job.folder, job.config).keys() - {"run.steps", "cluster.address"}:
        return []
    return job.folder.read_metrics()


class Session:
    """Keeps the engines loaded from one job to the next, which saves the minutes that loading a base takes.

        with Session() as session:
            for seed in (0, 1):
                session.train(changed(config, {"run.seed": seed, "run.dir": f"runs/seed{seed}"}))

    A job whose model, layout or lengths differ gets new engines. `group` is the jobs' group in Weights & Biases.
    """

    def __init__(self, group: str | None = None) -> None:
        self._group = group
        self._stack = ExitStack()
        self._running: tuple[dict[str, Any], RunningEngines] | None = None
        self._deadline = Deadline()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_engines()

    def _stop_engines(self) -> None:
        self._running = None
        self._stack.close()

    def load(self, job: Job, needs_trainer: bool = True) -> RunningEngines:
        """Returns engines for the job: those that run already if they fit, and otherwise new ones."""
        settings = _engine_settings(job.config)
        if self._running is None or self._running[0] != settings or not _suffice(self._running[1], job, needs_trainer):
            self._stop_engines()
            if not needs_trainer:
                job.leave_out_trainer()
            self._running = settings, self._launch(job)
        job.require_base(self._running[1].fingerprint)
        job.use_sampler_layout(self._running[1].engines.config.rollout)
        return self._running[1]

    def _launch(self, job: Job) -> RunningEngines:
        """Starts the engines, and again if an actor dies or hangs. One that raises most likely has a wrong set-up."""
        failures = 0
        limit = job.config.cluster.restarts
        while True:
            try:
                return self._stack.enter_context(launched(job))
            except ActorCrashed:
                raise
            except ActorLost as lost:
                if (failures := failures + 1) > limit:
                    raise given_up(lost, limit) from None
                say(f"{lost}\nLoading again (try {failures} of {limit}).")

    def train(self, config: Config) -> None:
        """Runs or resumes one job. Its config is checked first, as one from the command line is."""
        config = checked(config)
        with (folder := folder_of(config)).locked():
            if config.run.rehearsal:  # it always starts afresh
                for checkpoint in folder.checkpoints().values():
                    remove_checkpoint(checkpoint)
            job = Job(config)
            with closing(job.task):
                self._train(job)

    def _train(self, job: Job) -> None:
        step = job.start.progress.step
        if job.finished and not has_open_alarm(job.config, read_events(job.folder.events), step):
            say(f"{job.folder.path} is at step {step} already. Raise run.steps to go on.")
            return
        self._deadline.recall(_comparable_steps(job))
        running = self.load(job)
        try:
            with closing(WandbLog(job.config, job.folder, self._group)) as wandb:
                Supervisor(job, running, wandb, self._deadline, in_sweep=self._group is not None).run()
        except GuardStop:
            raise
        except BaseException:  # a rank may be dead, or waiting for another
            self._stop_engines()
            raise
        say(f"Done. The run is in {job.folder.path}")
