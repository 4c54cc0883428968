"""Everything about a run that can be checked before a weight is loaded."""

from postrain import signals
from postrain.config import Config, RolloutConfig, without_trainer
from postrain.errors import PostrainError
from postrain.models import folders
from postrain.monitor.console import say
from postrain.orchestrator.best_checkpoint import require_set
from postrain.orchestrator.held_out import describe_held_out
from postrain.orchestrator.model_info import ModelInfo
from postrain.orchestrator.objective_parts import ObjectiveParts
from postrain.orchestrator.resume import changes_since, require_same_data, show_changes
from postrain.orchestrator.starting_point import StartingPoint, find_starting_point
from postrain.store.checkpoints import Manifest, Progress
from postrain.store.run_folder import RunFolder
from postrain.tasks.data.identity import packed
from postrain.tasks.task import Task

_CHECKED_PROMPTS = 10_000


class Job:
    """One run's model, task and folder, and `start`, the point from which its first attempt begins.

    Making a job reads and checks the user's files, raises for every mistake that shows without the engines, and
    changes nothing in the run folder. Training does not change the job.
    """

    def __init__(self, config: Config) -> None:
        self.model = ModelInfo(config)
        config = self.model.run_config  # a rehearsal has its own
        if self.model.base is None and folders.is_folder(config.model.path):
            self.model.fetch()  # says which file is missing
        self.folder = RunFolder(config.run.dir)
        self.folder.refuse_foreign()
        start = find_starting_point(self.folder, config, self.model.spec)
        self.config = start.config
        changes = changes_since(self.folder, self.config) if start.resume else {}
        show_changes(changes, self.config)
        self._require_fit(start)
        self.task = Task(config, self.model.folder)
        self.data_fingerprint = self.task.prompts.fingerprint()
        if start.resume:
            require_same_data(start.resume, self.data_fingerprint, changes)
        self._check_prompts(start.progress)
        self.objective = ObjectiveParts.of(self.config, self.model, self.task)
        self._warn_of_another_teacher(start)
        require_set(self.config, self.task.prompts)
        self.start = start.with_trained_prompts(self.task.tokenizer)
        describe_held_out(self.task.prompts, self.start)

    def next_start(self, before: StartingPoint) -> StartingPoint:
        """Returns the point from which the run folder now lets the run go on, after an attempt from `before`."""
        return find_starting_point(self.folder, before.config, self.model.spec).with_trained_prompts(
            self.task.tokenizer
        )

    @property
    def finished(self) -> bool:
        """Whether the run had its last step, and that step's evaluation, before this job."""
        step = self.start.progress.step
        return bool(self.start.resume) and step >= self.config.run.steps and not self.folder.awaits_evaluation(step)

    def manifest(self, start: StartingPoint, progress: Progress, fingerprint: str) -> Manifest:
        """Describes the run at `progress`, for a checkpoint. It reads no data file, which may have ended the run."""
        prompts = self.task.prompts
        drawn = prompts.digests_drawn(start.progress.prompts_used, progress.prompts_used)
        trained = (start.trained_prompts or set()) | drawn
        return Manifest(
            progress=progress,
            base_fingerprint=fingerprint,
            lora=self.model.spec.settings(),
            data_fingerprint=self.data_fingerprint,
            base_constants=self.model.constants(),
            trained_prompts=packed(trained),
            held_out_prompts=len(prompts.held_out),
            held_out_trained_on=sum(prompts.held_out_keys.found_in(trained)),
            teacher_fingerprint=self.objective.teacher_fingerprint,
        )

    def require_base(self, fingerprint: str) -> None:
        """Raises if a checkpoint that the job starts or learns from was trained on other weights than those loaded."""
        for origin in (self.start.origin, self.objective.teacher_origin):
            if origin and origin.manifest:
                self.model.require_base_of(origin.folder, origin.manifest, fingerprint)

    def leave_out_trainer(self) -> None:
        """Makes `launched` plan and start the samplers alone."""
        self.model.config = without_trainer(self.model.config)

    def use_sampler_layout(self, layout: RolloutConfig) -> None:
        """Takes over the layout that the samplers really have, which `ModelInfo.fall_back_to_tp` may have changed."""
        for config in (self.config, self.model.config):
            config.rollout.tp = layout.tp
            config.rollout.dp = layout.dp

    def note_progress(self) -> None:
        """Records that the run folder has gained something, so that requeuing this job is worth it."""
        if not self.config.run.rehearsal:  # which starts afresh in every job
            signals.note_progress()

    def _require_fit(self, start: StartingPoint) -> None:
        if (origin := start.resume) and origin.manifest:
            self.model.spec.require_settings(origin.manifest.lora, origin.folder)
            if (seed := start.progress.seed) != self.config.run.seed:
                raise PostrainError(
                    f"{origin.folder} was made with run.seed={seed}. Set that, or choose another run.dir."
                )

    def _warn_of_another_teacher(self, start: StartingPoint) -> None:
        before = start.resume.manifest.teacher_fingerprint if start.resume and start.resume.manifest else None
        if before and self.objective.teacher_fingerprint not in (None, before):
            say(f"Warning: {self.config.teacher.adapter} is not the adapter that has taught this run so far.")

    def _check_prompts(self, progress: Progress) -> None:
        """Reads the prompts of the coming steps, so that a bad row stops the run now."""
        rollout = self.config.rollout
        for warning in self.task.prompts.warnings:
            say(f"Warning: {warning}")
        wanted = max(1, self.config.run.steps - progress.step) * rollout.prompts_per_step
        rows, too_long = self.task.check(progress.prompts_used, min(wanted, _CHECKED_PROMPTS))
        if too_long:
            what = "rows" if self.config.is_sft else "prompts"
            say(f"{too_long} of the next {rows} {what} exceed {self.task.prompts.limit} and are left out.")
        for notice in self.task.notices:
            say(f"Warning: {notice}")
