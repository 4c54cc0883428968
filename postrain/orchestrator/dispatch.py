"""Chooses the sampler rank of each group of episodes. A group stays on its rank, which has its context cached."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from postrain.orchestrator.scheduler import ReplicaScheduler
from postrain.samples import Completion, Decoding, Request


@dataclass
class _Rank:
    """A data-parallel rank of a replica, and what is under way on it."""

    scheduler: ReplicaScheduler
    number: int
    groups: int = 0
    episodes: int = 0  # of those groups, also the ones that have ended
    requests: int = 0


class Dispatcher:
    """Spreads groups over the ranks of all replicas, each of which decodes up to `capacity` sequences at once.

    Groups go to the rank with the fewest for as long as they fit. The others are not queued at a rank, where they might
    wait behind long samples while another is idle. They go to the first rank that runs short of requests.
    """

    def __init__(self, schedulers: Sequence[ReplicaScheduler], dp: int, capacity: int | None) -> None:
        self._schedulers = schedulers
        self._ranks = [_Rank(scheduler, number) for number in range(dp) for scheduler in schedulers]
        self._capacity = capacity if capacity and len(self._ranks) > 1 else float("inf")
        self._unplaced: set[GroupPolicy] = set()
        self._waiting: deque[GroupPolicy] = deque()  # those of them that have a request

    @property
    def needed_schedulers(self) -> list[ReplicaScheduler]:
        """Those that have a group, or may get one."""
        with_groups = {rank.scheduler for rank in self._ranks if rank.groups}
        return [scheduler for scheduler in self._schedulers if self._unplaced or scheduler in with_groups]

    def begin(self, episodes: int) -> "GroupPolicy":
        group = GroupPolicy(self, episodes)
        rank = min(self._ranks, key=lambda each: each.groups)
        if rank.episodes < self._capacity and not self._unplaced:
            group.place(rank)
        else:
            self._unplaced.add(group)
        return group

    def end(self, group: "GroupPolicy") -> None:
        self._unplaced.discard(group)  # its episodes may never have sampled
        if group.rank:
            group.rank.groups -= 1
            group.rank.episodes -= group.episodes

    def ask_for_rank(self, group: "GroupPolicy") -> None:
        if group not in self._waiting:
            self._waiting.append(group)
        self.fill_ranks()

    def fill_ranks(self) -> None:
        """Places waiting groups, until each rank has a request queued for the next sequence that ends."""
        while self._waiting and (rank := min(self._ranks, key=lambda each: each.requests)).requests <= self._capacity:
            if (group := self._waiting.popleft()) in self._unplaced:
                self._unplaced.remove(group)
                group.place(rank)


class GroupPolicy:
    """The `SamplingPolicy` of one group's episodes. Their requests wait until the group has a rank."""

    def __init__(self, dispatcher: Dispatcher, episodes: int) -> None:
        self.episodes = episodes
        self.rank: _Rank | None = None
        self._dispatcher = dispatcher
        self._placed = asyncio.Event()
        self._running_episodes = 0
        self._requests = 0

    def place(self, rank: _Rank) -> None:
        self.rank = rank
        rank.groups += 1
        rank.episodes += self.episodes
        rank.requests += self._requests
        rank.scheduler.running_episodes += self._running_episodes
        self._placed.set()

    async def sample(self, ids: list[int], decoding: Decoding, seed: int) -> Completion:
        try:
            with self._counted(requests=1):
                if not self.rank:
                    self._dispatcher.ask_for_rank(self)
                    await self._placed.wait()
                assert self.rank
                return await self.rank.scheduler.sample(Request(ids, seed, self.rank.number), decoding)
        finally:
            self._dispatcher.fill_ranks()

    @contextmanager
    def running_episode(self) -> Iterator[None]:
        with self._counted(episodes=1):
            yield

    @contextmanager
    def _counted(self, episodes: int = 0, requests: int = 0) -> Iterator[None]:
        """Counts these as under way in the block, during which the group may get its rank."""
        self._count(episodes, requests)
        try:
            yield
        finally:
            self._count(-episodes, -requests)

    def _count(self, episodes: int, requests: int) -> None:
        self._running_episodes += episodes
        self._requests += requests
        if self.rank:
            self.rank.scheduler.running_episodes += episodes
            self.rank.requests += requests
