"""Everything about a run that can be checked before a weight is loaded."""

from postrain.config import Config, as_overrides, changed
from postrain.errors import PostrainError
from postrain.models import folders
from postrain.monitor.console import say
from postrain.orchestrator.model_info import ModelInfo
from postrain.orchestrator.resume import (
    changes_since,
    checkpoint_of,
    newest_whole,
    require_same_data,
    show_changes,
    trained_prompts,
)
from postrain.orchestrator.warm_start import find_warm_start
from postrain.store.checkpoints import Manifest, Progress
from postrain.store.events import kept_overrides, read_events
from postrain.store.run_folder import RunFolder
from postrain.tasks.data.identity import packed
from postrain.tasks.task import Task

_CHECKED_PROMPTS = 10_000


class Job:
    """Making one changes nothing in the run folder."""

    def __init__(self, config: Config) -> None:
        self.model = ModelInfo(config)
        self.config = config = self.model.config
        if self.model.base is None and folders.is_folder(config.model.path):
            self.model.fetch()  # says which file is missing
        self.folder = RunFolder(config.run.dir)
        self.folder.refuse_foreign()
        self._find_origin()
        changes = changes_since(self.folder, self.config) if self.resume else {}
        show_changes(changes, self.config)
        self._require_fit()
        self.task = Task(config, self.model.folder)
        self.data_fingerprint = self.task.prompts.fingerprint()
        if self.resume:
            require_same_data(self.resume, self.data_fingerprint, changes)
        for warning in self.task.prompts.warnings:
            say(f"Warning: {warning}")
        wanted = max(1, config.run.steps - self.progress.step) * config.rollout.prompts_per_step
        rows, too_long = self.task.check(self.progress.prompts_used, min(wanted, _CHECKED_PROMPTS))
        if too_long:
            limit = config.rollout.max_prompt_tokens
            say(f"{too_long} of the next {rows} prompts exceed rollout.max_prompt_tokens={limit} and are left out.")
        for notice in self.task.notices:
            say(f"Warning: {notice}")
        self._recall_training()
        self._describe_held_out()

    def find_start(self) -> None:
        """Reads from the run folder where to go on, and with which of the guard's changes."""
        self._find_origin()
        self._recall_training()

    def _find_origin(self) -> None:
        if kept := kept_overrides(self.config, read_events(self.folder.events)):
            say(f"The guard has set {as_overrides(kept)} for this run. {self.folder.events} says why.")
            self.config = changed(self.config, kept)
        self.resume = newest_whole(self.folder)
        self.warm_start = find_warm_start(self.config, self.model.spec) if self.resume is None else None
        manifest = self.resume.manifest if self.resume else None
        self.progress = manifest.progress if manifest else Progress(self.config.run.seed)

    def _recall_training(self) -> None:
        """Finds the prompts that the starting adapter was trained on. They are None if nothing records them."""
        origin = self.resume or self.warm_start
        self._checkpoint = checkpoint_of(origin) if origin else None
        self._trained: set[bytes] | None = None if origin else set()
        if self._checkpoint:
            self._trained = trained_prompts(self._checkpoint, self.config, self.task.tokenizer)

    def held_out_trained_on(self) -> list[bool] | None:
        """For each held-out prompt, whether the starting adapter was trained on it. None if that is not known."""
        return None if self._trained is None else self.task.prompts.held_out_keys.found_in(self._trained)

    def _describe_held_out(self) -> None:
        prompts = self.task.prompts
        if not prompts.held_out:
            if self.config.eval.size:
                say("data.eval is not set, so there is no held-out evaluation.")
            return
        if prompts.held_out_too_long:
            say(f"{prompts.held_out_too_long} held-out prompts exceed rollout.max_prompt_tokens and are left out.")
        if self.progress.step < self.config.run.steps:
            for message in (message for overlap in prompts.overlaps for message in overlap.messages()):
                say(message)
        if self._checkpoint is None:
            return
        if (seen := self.held_out_trained_on()) is None:
            say(f"{self._checkpoint.folder} does not list the prompts that it has seen. Some may be held-out ones.")
        elif any(seen):
            say(
                f"Warning: {self._checkpoint.folder} was trained on {sum(seen)} of the {len(seen)} held-out prompts, "
                "so their scores are not held out. Set data.eval and eval.size to prompts that it has not seen."
            )
        if similar := prompts.held_out_keys.count_similar(self._trained or ()):
            say(
                f"Warning: {self._checkpoint.folder} was trained on the text of {similar} of the "
                f"{len(prompts.held_out)} held-out prompts, with other system messages, tools or columns for the "
                "environment."
            )

    @property
    def finished(self) -> bool:
        step = self.progress.step
        return self.resume is not None and step >= self.config.run.steps and not self.folder.awaits_evaluation(step)

    def _require_fit(self) -> None:
        if (origin := self.resume) and origin.manifest:
            self.model.spec.require_settings(origin.manifest.lora, origin.folder)
            if (seed := self.progress.seed) != self.config.run.seed:
                raise PostrainError(
                    f"{origin.folder} was made with run.seed={seed}. Set that, or choose another run.dir."
                )

    def manifest(self, progress: Progress, fingerprint: str) -> Manifest:
        """Describes the run at `progress`. It reads no data file, which may be what has ended the run."""
        prompts = self.task.prompts
        trained = (self._trained or set()) | prompts.digests_drawn(self.progress.prompts_used, progress.prompts_used)
        return Manifest(
            progress=progress,
            base_fingerprint=fingerprint,
            lora=self.model.spec.settings(),
            data_fingerprint=self.data_fingerprint,
            base_constants=self.model.constants(),
            trained_prompts=packed(trained),
            held_out_prompts=len(prompts.held_out),
            held_out_trained_on=sum(prompts.held_out_keys.found_in(trained)),
        )

    def require_base(self, fingerprint: str) -> None:
        if (origin := self.resume or self.warm_start) and origin.manifest:
            self.model.require_base_of(origin.folder, origin.manifest, fingerprint)
