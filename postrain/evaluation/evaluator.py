"""Has the samplers play the held-out prompts under one policy after another, and saves the samples."""

import os
import tempfile
import time
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from postrain.config import SFT, AlgoConfig, Config, TeacherConfig, changed
from postrain.errors import PostrainError
from postrain.evaluation.estimates import Json, Row, by_set, counts, estimates
from postrain.hydra_config import checked
from postrain.monitor.console import say
from postrain.orchestrator.collector import EVALUATION, Collector
from postrain.orchestrator.held_out import held_out_trained_on
from postrain.orchestrator.job import Job
from postrain.orchestrator.sample_records import eval_records
from postrain.orchestrator.starting_point import StartingPoint, find_starting_point
from postrain.orchestrator.startup import RunningEngines
from postrain.session import Session
from postrain.store.run_folder import RunFolder, run_and_checkpoint, write_lines
from postrain.tasks.scoring.arguments import trainer_state
from postrain.tasks.summary import rewards_of


def _may_write(path: Path) -> bool:
    return os.access(next(each for each in (path, *path.parents) if os.access(each, os.F_OK)), os.W_OK)


def _own_folder(run: Path) -> Path:
    """Chooses where an evaluation writes, so that it leaves the run's own logs and audit alone."""
    folder = run / "evaluate"
    if _may_write(folder) and all(map(_may_write, folder.rglob("*"))):
        return folder
    folder = Path(tempfile.gettempdir()) / f"postrain-evaluate-{uuid.uuid4().hex[:8]}"
    say(f"{run} is read-only, so this evaluation logs to {folder / 'logs'}")
    return folder


def _for_evaluation(config: Config, folder: Path) -> Config:
    """Takes out what only training uses, such as a teacher and the user's objective. SFT's rows stay what they are."""
    algo = AlgoConfig(loss=SFT if config.is_sft else AlgoConfig.loss, routing_replay=config.algo.routing_replay)
    training_only = {"run.steps": 0, "checkpoint.best": None, "checkpoint.best_is": "max"}
    result = changed(config, {"run.dir": str(folder), "eval.generate": True} | training_only)
    if result.eval.size and not result.has_reward:
        raise PostrainError("There is nothing to score the samples with. Add reward.fn to the command.")
    return replace(result, algo=algo, teacher=TeacherConfig())


def _steps_of(policy: StartingPoint) -> int:
    return policy.warm_start.manifest.progress.step if policy.warm_start and policy.warm_start.manifest else 0


class Evaluator:
    """Making one checks the config and the data. The samplers load when the first policy is scored."""

    def __init__(self, session: Session, config: Config, samples: int | None, threshold: float) -> None:
        self._session = session
        self._config = config = checked(config)
        self._samples = config.rollout.group_size if samples is None else samples
        self._threshold = threshold
        if self._samples < 1:
            raise PostrainError("--samples must be at least 1.")
        # Several samples need a temperature to differ.
        self._temperature = config.eval.temperature or (config.rollout.temperature if self._samples > 1 else 0.0)
        folder = _own_folder(Path(config.run.dir).expanduser().absolute())
        self._job = Job(_for_evaluation(config, folder))
        self.own_policy = self._job.start

    def close(self) -> None:
        self._job.task.close()

    @cached_property
    def _running(self) -> RunningEngines:
        return self._session.load(self._job, needs_trainer=False)

    def policy_at(self, path: Path | None) -> StartingPoint:
        """Finds and checks another adapter, which must fit the same settings. A run stands for its last checkpoint."""
        if path is not None and RunFolder(path).is_run():
            path = run_and_checkpoint(path)[1]
        job = self._job
        config = changed(job.config, {"lora.init_from": None if path is None else str(path)})
        try:
            return find_starting_point(job.folder, config, job.model.spec).with_trained_prompts(job.task.tokenizer)
        except PostrainError as error:
            error.add_note("That is about the policy to compare with. Both share one slot for the adapter.")
            raise

    def score(self, policy: StartingPoint) -> tuple[Json, list[Row]]:
        """Returns a policy's result, as `evaluate --json` prints it, and its rewards on each prompt."""
        job = self._job
        prompts = job.task.prompts
        if not prompts.held_out:
            raise PostrainError(
                "There is nothing to evaluate on. Set data.eval, and eval.size to the number of prompts."
            )
        running = self._running
        origin = policy.warm_start
        manifest = origin.manifest if origin else None
        if origin and manifest:
            job.model.require_base_of(origin.folder, manifest, running.fingerprint)
        running.engines.samplers.load_stored(_steps_of(policy), origin.folder if origin else None)
        collector = Collector(job.config, job.task, running.engines.samplers.replicas)
        # A reward that depends on the step must treat two policies alike.
        state = trainer_state(self._config, _steps_of(self.own_policy))
        groups = collector.sample_groups(prompts.held_out, self._samples, self._temperature, EVALUATION, state, {})

        name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{origin.folder.name if origin else 'base'}_{uuid.uuid4().hex[:4]}"
        write_lines(file := job.folder.path / f"{name}.jsonl", eval_records(groups, prompts))
        rows = list(
            map(Row, prompts.held_out, prompts.held_out_keys.keys, prompts.held_out_sets, map(rewards_of, groups))
        )
        return self._result(policy, rows) | {"sample_file": str(file)}, rows

    def _result(self, policy: StartingPoint, rows: list[Row]) -> Json:
        def figures(some: list[Row]) -> Json:
            return counts(some, self._samples) | {"estimates": estimates(some, self._samples, self._threshold)}

        seen = held_out_trained_on(self._job.task.prompts, policy)
        unseen = [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen] if seen else []
        return {
            "adapter": policy.config.lora.init_from,
            "samples": self._samples,
            "temperature": self._temperature,
            **figures(rows),
            "trained_on": None if seen is None else sum(seen),
            "held_out_estimates": figures(unseen)["estimates"],
            "sets": {name: figures(own) for name, own in by_set(rows).items()},
            "logs": str(self._job.folder.logs),
        }
