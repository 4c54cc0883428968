"""Everything about a run that can be checked before a weight is loaded."""

from postrain.blueprint import Blueprint
from postrain.config import Config, as_overrides, changed
from postrain.errors import PostrainError
from postrain.models import store
from postrain.resume import changes_since, newest_whole, require_same_data, show_changes
from postrain.tasks.task import Task
from postrain.tracking.checkpoints import Manifest, Progress
from postrain.tracking.console import say
from postrain.tracking.events import kept_overrides, read_events
from postrain.tracking.run_folder import RunFolder
from postrain.warm_start import find_warm_start

_CHECKED_PROMPTS = 10_000


class Job:
    """Making one changes nothing in the run folder."""

    def __init__(self, config: Config) -> None:
        self.model = Blueprint(config)
        self.config = config = self.model.config
        if self.model.base is None and store.is_folder(config.model.path):
            self.model.fetch()  # says which file is missing
        self.folder = RunFolder(config.run.dir)
        self.folder.refuse_foreign()
        self.find_start()
        changes = changes_since(self.folder, self.config) if self.resume else {}
        show_changes(changes, self.config)
        self._require_fit()
        self.task = Task(config, self.model.folder)
        self.data_fingerprint = self.task.prompts.fingerprint()
        if self.resume:
            require_same_data(self.resume, self.data_fingerprint, changes)
        wanted = max(1, config.run.steps - self.progress.step) * config.rollout.prompts_per_step
        rows, too_long = self.task.check(self.progress.prompts_used, min(wanted, _CHECKED_PROMPTS))
        if too_long:
            limit = config.rollout.max_prompt_tokens
            say(f"{too_long} of the next {rows} prompts exceed rollout.max_prompt_tokens={limit} and are left out.")
        if skipped := self.task.prompts.held_out_too_long:
            say(f"{skipped} held-out prompts exceed rollout.max_prompt_tokens and are left out.")
        if not self.task.prompts.held_out_is_clean:
            say("data.eval is data.train, which is too small to set eval.size rows aside: eval/reward is not held out.")
        if not self.task.prompts.held_out and config.eval.size:
            say("data.eval is not set, so there is no held-out evaluation.")

    def find_start(self) -> None:
        """Reads from the run folder where to go on, and with which of the guard's changes."""
        if kept := kept_overrides(self.config, read_events(self.folder.events)):
            say(f"The guard has set {as_overrides(kept)} for this run. {self.folder.events} says why.")
            self.config = changed(self.config, kept)
        self.resume = newest_whole(self.folder)
        self.warm_start = find_warm_start(self.config, self.model.spec) if self.resume is None else None
        manifest = self.resume.manifest if self.resume else None
        self.progress = manifest.progress if manifest else Progress(self.config.run.seed)

    @property
    def finished(self) -> bool:
        step = self.progress.step
        return self.resume is not None and step >= self.config.run.steps and not self.folder.awaits_evaluation(step)

    def _require_fit(self) -> None:
        if (origin := self.resume or self.warm_start) and origin.manifest:
            self.model.spec.require_settings(origin.manifest.lora, origin.folder)
            if (seed := self.progress.seed) != self.config.run.seed:
                raise PostrainError(
                    f"{origin.folder} was made with run.seed={seed}. Set that, or choose another run.dir."
                )

    def manifest(self, progress: Progress, fingerprint: str) -> Manifest:
        model = self.model
        return Manifest(progress, fingerprint, model.spec.settings(), self.data_fingerprint, model.constants())

    def require_base(self, fingerprint: str) -> None:
        if (origin := self.resume or self.warm_start) and origin.manifest:
            self.model.require_base_of(origin.folder, origin.manifest, fingerprint)
