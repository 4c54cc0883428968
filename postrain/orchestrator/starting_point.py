"""Where an attempt at a run begins: its newest checkpoint, a warm start, or a fresh adapter."""

from dataclasses import dataclass, replace
from typing import Self

from postrain.adapter.spec import AdapterSpec
from postrain.cluster.trainers import TrainerGroup
from postrain.config import Config, as_overrides, changed
from postrain.monitor.console import say
from postrain.orchestrator.resume import Origin, checkpoint_of, newest_whole, trained_prompts
from postrain.orchestrator.warm_start import find_warm_start
from postrain.store.checkpoints import Progress
from postrain.store.events import kept_overrides, read_events
from postrain.store.run_folder import RunFolder
from postrain.tasks.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class StartingPoint:
    """What differs between the attempts at one job. A rollback or a lost trainer leads to a new one."""

    config: Config  # with the settings that the guard's rollbacks have changed
    resume: Origin | None  # the run's own checkpoint
    warm_start: Origin | None  # what `lora.init_from` names, if there is nothing to resume
    progress: Progress
    trained_prompts: set[bytes] | None = None  # digests of what the adapter was trained on, or None if not known

    @property
    def origin(self) -> Origin | None:
        return self.resume or self.warm_start

    def with_trained_prompts(self, tokenizer: Tokenizer) -> Self:
        """Returns a copy that knows `trained_prompts`, if anything records them."""
        if self.origin is None:
            return replace(self, trained_prompts=set())
        checkpoint = checkpoint_of(self.origin)
        digests = trained_prompts(checkpoint, self.config, tokenizer) if checkpoint else None
        return replace(self, trained_prompts=digests)

    def load_into(self, trainers: TrainerGroup) -> None:
        """Gives the trainer this adapter, and for a resume its optimizer's state."""
        trainers.reset(self.config)
        if self.resume:
            trainers.load_checkpoint(self.resume.folder, self.progress.optimizer_steps)
        elif self.warm_start:
            trainers.warm_start(self.warm_start.folder)


def find_starting_point(folder: RunFolder, config: Config, spec: AdapterSpec) -> StartingPoint:
    """Reads from the run folder where to go on, and with which of the guard's changes."""
    if kept := kept_overrides(config, read_events(folder.events)):
        say(f"The guard has set {as_overrides(kept)} for this run. {folder.events} says why.")
        config = changed(config, kept)
    resume = newest_whole(folder)
    warm_start = find_warm_start(config, spec) if resume is None else None
    progress = resume.manifest.progress if resume and resume.manifest else Progress(config.run.seed)
    return StartingPoint(config, resume, warm_start, progress)
