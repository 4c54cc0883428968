"""The samplers' ranks, as objects in the driver."""

import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from postrain.adapter.spec import Probe
from postrain.cluster.calls import Actor
from postrain.cluster.group import ActorGroup
from postrain.cluster.placement import Placement
from postrain.samples import Completion, Decoding, Request

if TYPE_CHECKING:
    from postrain.sampler.sampler import Sampler


class Replica(ActorGroup["Sampler"]):
    """One vLLM engine, on `rollout.tp` x `rollout.dp` ranks of `postrain.sampler.sampler.Sampler`.

    All ranks get the same calls. Each run of `rollout.tp` ranks samples the requests of its own groups.
    `check_stop` is called while a method waits, and raises to end the wait.
    """

    def __init__(self, placement: Placement, index: int) -> None:
        super().__init__(placement)
        self._index = index
        self._seconds_without_completion = 0.0

    @property
    def actors(self) -> list[Actor["Sampler"]]:
        return self._placement.replicas[self._index]

    def clear(self, check_stop: Callable[[], None]) -> None:
        """Drops the requests under way, and the prefix cache."""
        self._seconds_without_completion = 0.0
        self.wait.interruptible(check_stop).finish(self.start(lambda rank: rank.clear()))

    def generate(
        self, new: Mapping[int, tuple[Request, Decoding]], steps: int, check_stop: Callable[[], None]
    ) -> dict[int, Completion]:
        """Adds requests by number, decodes for at most `steps` steps, and returns the first completions to end.

        A replica that keeps answering but completes nothing for `cluster.timeout_s` counts as hung.
        """
        wait = self.wait.interruptible(check_stop)
        began = time.monotonic()
        calls = self.start(lambda rank: rank.generate(new, steps))
        ended = dict(ChainMap(*wait.finish(calls)))  # of the ranks that give a completion, the first has its routes
        # One call counts for a part of the limit at most, as the whole job may have been suspended during it.
        seconds = min(time.monotonic() - began, wait.timeout_s / 4)
        self._seconds_without_completion = 0.0 if ended else self._seconds_without_completion + seconds
        if self._seconds_without_completion >= wait.timeout_s:
            raise wait.timed_out(calls)
        return ended

    def pause(self, check_stop: Callable[[], None]) -> dict[int, Completion]:
        """Ends the requests under way at their next token, and returns what those that have begun have so far."""
        return dict(ChainMap(*self.wait.interruptible(check_stop).finish(self.start(lambda rank: rank.pause()))))

    def generate_all(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Samples the requests to their ends, in one call."""
        return self.wait.interruptible().finish(self.start(lambda rank: rank.generate_all(requests, decoding)))[0]


class SamplerGroup(ActorGroup["Sampler"]):
    """The ranks of all `rollout.workers` replicas. Sampling goes to one of `replicas`, and all else to every rank."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self.replicas = [Replica(placement, index) for index in range(len(placement.replicas))]

    @property
    def actors(self) -> list[Actor["Sampler"]]:
        return [actor for replica in self._placement.replicas for actor in replica]

    def score(self, texts: list[list[int]]) -> list[list[list[float]]]:
        """Returns every rank's logprobs for the texts, as `[ranks, texts, tokens - 1]`."""
        return self.run(lambda rank: rank.score(texts))

    def load_stored(self, version: int, source: Path | Probe | None) -> None:
        self.run(lambda rank: rank.load_stored(version, source))

    def release(self) -> None:
        self.run(lambda rank: rank.release())

    def restore(self) -> None:
        self.run(lambda rank: rank.restore())

    def share_weights(self, folder: Path) -> None:
        self.run(lambda rank: rank.share_weights(folder))
