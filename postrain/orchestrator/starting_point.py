"""Where an attempt at a run begins: its newest checkpoint, a warm start, or a fresh adapter."""

from dataclasses import dataclass, replace
from typing import Self

from postrain.adapter.spec import AdapterSpec
from postrain.cluster.trainers import TrainerGroup
from postrain.config import Config, as_overrides, changed
from postrain.monitor.console import say
from postrain.orchestrator.objective_parts import ObjectiveParts
from postrain.orchestrator.resume import Origin, checkpoint_of, newest_whole, trained_prompts
from postrain.orchestrator.warm_start import find_warm_start
from postrain.store.checkpoints import Progress
from postrain.store.events import kept_overrides, read_events
from postrain.store.frozen_adapters import REFERENCE, FrozenAdapter
from postrain.store.run_folder import RunFolder
from postrain.support.files import remove, staged
from postrain.tasks.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class StartingPoint:
    """What differs between the attempts at one job. A rollback or a lost trainer leads to a new one."""

    config: Config  # with the settings that the guard's rollbacks have changed
    resume: Origin | None  # the run's own checkpoint
    warm_start: Origin | None  # what `lora.init_from` names, if there is nothing to resume
    progress: Progress
    new_reference: Origin | None = None  # the same, if the KL term pulls toward it and the run has no copy yet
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

    def load_into(self, trainers: TrainerGroup, objective: ObjectiveParts) -> None:
        """Gives the trainer this adapter, for a resume its optimizer's state, and what its objective needs."""
        folder = RunFolder(self.config.run.dir)
        if self.new_reference or not self.resume:
            self._store_reference(trainers, folder)
        objective.reset(trainers, self.config)
        if self.resume:
            trainers.load_checkpoint(self.resume.folder, self.progress.optimizer_steps)
        elif self.warm_start:
            trainers.warm_start(self.warm_start.folder)
        if self.config.algo.kl.pulls_to_start and folder.reference.exists():
            trainers.load_frozen(REFERENCE, FrozenAdapter(folder.reference, self.config.lora))

    def _store_reference(self, trainers: TrainerGroup, folder: RunFolder) -> None:
        """Keeps the starting policy in the run folder. By a resume, `lora.init_from` may be gone or trained further."""
        remove(folder.reference)
        if self.new_reference:
            trainers.reset(self.config)
            trainers.warm_start(self.new_reference.folder)
            with staged(folder.reference) as draft:
                trainers.write_adapter(draft)


def find_starting_point(folder: RunFolder, config: Config, spec: AdapterSpec) -> StartingPoint:
    """Reads from the run folder where to go on, and with which of the guard's changes."""
    if kept := kept_overrides(config, read_events(folder.events)):
        say(f"The guard has set {as_overrides(kept)} for this run. {folder.events} says why.")
        config = changed(config, kept)
    resume = newest_whole(folder)
    needs_reference = config.algo.kl.pulls_to_start and not (resume and folder.reference.exists())
    initial = find_warm_start(config, spec) if resume is None or needs_reference else None
    if needs_reference and initial is None:
        say("Warning: lora.init_from is not set, so algo.kl.reference=start is the base model.")
    progress = resume.manifest.progress if resume and resume.manifest else Progress(config.run.seed)
    return StartingPoint(config, resume, None if resume else initial, progress, initial if needs_reference else None)
