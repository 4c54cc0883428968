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
from postrain.orchestrator.loop import Loop
from postrain.orchestrator.resume import changes_since
from postrain.orchestrator.startup import RunningEngines, launched
from postrain.store.checkpoints import remove_checkpoint
from postrain.store.events import read_events
from postrain.store.run_folder import folder_of

# Settings that loaded engines, their memory plan and their checks do not depend on.
_FREE_SECTIONS = ("run", "optim", "algo", "guard", "wandb", "checkpoint", "data", "reward", "env")
_FREE_KEYS = (
    "lora.init_from",
    "cluster.restarts",
    "eval.every",
    "eval.temperature",
    "rollout.temperature",
    "rollout.top_p",
    "rollout.max_staleness",
)


def _engine_settings(config: Config) -> dict[str, Any]:
    sections = {key: value for key, value in flattened(config).items() if key.split(".")[0] not in _FREE_SECTIONS}
    return {key: value for key, value in sections.items() if key not in _FREE_KEYS} | {
        "routes": config.algo.routing_replay,
        "eval.size": max(config.eval.size, config.rollout.prompts_per_step * config.rollout.group_size),
    }


def _comparable_steps(job: Job) -> list[dict[str, Any]]:
    """The run's metrics so far, unless a setting has changed, which may have made its steps shorter."""
    if not job.resume or changes_since(job.folder, job.config).keys() - {"run.steps", "cluster.address"}:
        return []
    return job.folder.read_metrics()


class Session:
    """A context manager. `group` names the sweep that its jobs belong to."""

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

    def load(self, job: Job) -> RunningEngines:
        settings = _engine_settings(job.config)
        if self._running is None or self._running[0] != settings:
            self._stop_engines()
            self._running = settings, self._launch(job)
        job.require_base(self._running[1].fingerprint)
        return self._running[1]

    def _launch(self, job: Job) -> RunningEngines:
        """Tries again if an actor dies or hangs. An exception this early is most likely a fault in the set-up."""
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
            with closing(job.task.reward):
                self._train(job)

    def _train(self, job: Job) -> None:
        if job.finished and not has_open_alarm(job.config, read_events(job.folder.events), job.progress.step):
            say(f"{job.folder.path} is at step {job.progress.step} already. Raise run.steps to go on.")
            return
        self._deadline.recall(_comparable_steps(job))
        loaded = self.load(job)
        try:
            with closing(WandbLog(job.config, job.folder, self._group)) as wandb:
                Loop(job, loaded, wandb, self._deadline, in_sweep=self._group is not None).run()
        except GuardStop:
            raise
        except BaseException:  # a rank may be dead, or waiting for another
            self._stop_engines()
            raise
        say(f"Done. The run is in {job.folder.path}")
