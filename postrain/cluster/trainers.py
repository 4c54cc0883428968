"""The trainer's ranks, as one object in the driver."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from postrain.adapter.spec import AdapterSpec, Probe, Shard
from postrain.cluster.calls import Actor
from postrain.cluster.faults import ActorLost
from postrain.cluster.group import ActorGroup
from postrain.cluster.object_store import stored
from postrain.cluster.placement import Placement
from postrain.config import Config
from postrain.samples import Divergence, Sample
from postrain.store.checkpoints import SaveRequest
from postrain.store.frozen_adapters import FrozenAdapter
from postrain.tasks.own_objective.loss import OwnLoss

if TYPE_CHECKING:
    from postrain.trainer.trainer import Trainer

_ANSWER_S = 60
_FIRST = slice(1)
_OTHERS = slice(1, None)


class TrainerGroup(ActorGroup["Trainer"]):
    """Calls `postrain.trainer.trainer.Trainer` on every rank, whose methods say what the calls do.

    All ranks compute the same metrics and logprobs, so these methods return the first rank's.
    """

    def __init__(self, placement: Placement, spec: AdapterSpec) -> None:
        super().__init__(placement)
        self._spec = spec

    @property
    def actors(self) -> list[Actor["Trainer"]]:
        return self._placement.trainers

    def update(self, groups: Sequence[Sequence[Sample]], step: int) -> dict[str, float]:
        """Trains on a step's samples, and returns the step's metrics."""
        batch = stored(groups)
        return self.run(lambda rank: rank.train_step(batch, step))[0]

    def kl_to_reference(self, samples: Sequence[Sample]) -> list[Divergence]:
        batch = stored(samples)
        return self.run(lambda rank: rank.kl_to_reference(batch))[0]

    def score(self, samples: Sequence[Sample], probe: Probe | None = None) -> list[list[float]]:
        batch = stored(samples)
        return self.run(lambda rank: rank.score(batch, probe))[0]

    def compute_gradients(self, samples: Sequence[Sample]) -> dict[str, float]:
        batch = stored(samples)
        return self.run(lambda rank: rank.compute_gradients(batch))[0]

    def reset(self, config: Config, own_loss: OwnLoss | None = None) -> None:
        self.run(lambda rank: rank.reset(config, own_loss))

    def load_frozen(self, role: str, adapter: FrozenAdapter) -> None:
        self.run(lambda rank: rank.load_frozen(role, adapter))

    def warm_start(self, folder: Path) -> None:
        self.run(lambda rank: rank.warm_start(folder))

    def load_checkpoint(self, folder: Path, optimizer_steps: int) -> None:
        self.run(lambda rank: rank.load_checkpoint(folder, optimizer_steps))

    def write_adapter(self, folder: Path) -> None:
        """Has the first rank write the whole adapter, in PEFT's format."""
        shards = self._whole_adapter()
        self.wait.finish(self.start(lambda rank: rank.write_adapter(folder, *shards), _FIRST))

    def begin_save(self, request: SaveRequest) -> None:
        """Starts saving a checkpoint and the adapter, which the ranks write in the background."""
        shards = self._whole_adapter()
        first = self.start(lambda rank: rank.begin_save(request, *shards), _FIRST)
        others = self.start(lambda rank: rank.begin_save(request), _OTHERS)
        self.wait.finish(first + others)

    def finish_save(self, wait: bool) -> bool:
        """Returns whether all ranks have ended their writing, and raises if it has failed."""
        return all(self.run(lambda rank: rank.finish_save(wait)))

    def require_updates(self, count: int) -> None:
        self.run(lambda rank: rank.require_updates(count))

    def require_idle(self) -> None:
        """Raises unless every rank answers soon. After a failure, one may be dead or wait for another for good."""
        try:
            self.roll_call(replace(self.wait, timeout_s=_ANSWER_S))
        except ActorLost as lost:
            raise ActorLost(f"{', '.join(sorted(lost.names))} did not answer.", lost.names) from None

    def release(self) -> None:
        self.run(lambda rank: rank.release())

    def restore(self) -> None:
        self.run(lambda rank: rank.restore())

    def share_weights(self, folder: Path) -> None:
        self.run(lambda rank: rank.share_weights(folder))

    def _whole_adapter(self) -> list[Shard]:
        return self.wait.as_arguments(self.start(lambda rank: rank.adapter_shard(self._spec.layers)))
