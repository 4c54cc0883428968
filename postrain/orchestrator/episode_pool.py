"""Runs groups of episodes at once in an event loop, and spreads them over the replicas."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field

from postrain.cluster.samplers import Replica
from postrain.orchestrator.dispatch import Dispatcher, GroupPolicy
from postrain.orchestrator.episodes import EpisodeFunction
from postrain.orchestrator.scheduler import ReplicaScheduler
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.summary import Group

_POLL_S = 0.2

SeededGroup = tuple[Prompt, Sequence[int]]  # a prompt, and the seed of each episode on it
OnGroup = Callable[[int, Group], None]  # takes a group's key and its episodes


class SamplingAbandoned(Exception):
    """Nobody wants this batch any more."""


@dataclass
class _GroupUnderWay:
    key: int
    policy: GroupPolicy
    ended: dict[int, Episode] = field(default_factory=dict)


class EpisodePool:
    """Plays episodes until `close`. The replicas decode for them only during a call of `sample`.

    Between two calls, an episode's environment or agent goes on, and its requests wait. Each replica has `dp` ranks,
    which each decode `capacity` sequences at once, and at most `concurrency` episodes run at once. `check_stop` is
    called now and then, and raises to end `sample`.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        check_stop: Callable[[], None],
        dp: int = 1,
        concurrency: int | None = None,
        capacity: int | None = None,
    ) -> None:
        self._check_stop = check_stop
        self._closing = threading.Event()
        self._replica_threads = ThreadPoolExecutor(len(replicas))
        self._schedulers = [ReplicaScheduler(each, self._replica_threads, self._check_wanted) for each in replicas]
        self._dispatcher = Dispatcher(self._schedulers, dp, capacity)
        self._turn: AbstractAsyncContextManager[None] = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
        self._episodes: set[asyncio.Task[None]] = set()  # the event loop itself keeps no task alive
        self._ended: deque[tuple[int, Group]] = deque()
        self._errors: list[BaseException] = []
        self._has_news = asyncio.Event()
        self._closed = asyncio.Event()
        # The event loop has a thread of its own, since the caller's may have one already, as in a notebook.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_until_closed, daemon=True)
        self._thread.start()

    @property
    def sampled_tokens(self) -> int:
        return sum(scheduler.sampled_tokens for scheduler in self._schedulers)

    def sample(
        self, episode: EpisodeFunction, new: Mapping[int, SeededGroup], on_group: OnGroup, enough: Callable[[], bool]
    ) -> None:
        """Starts the `new` groups, and samples for them and the earlier ones until `enough()`.

        `on_group` gets each group as soon as it has ended, or in the next call if that was after `enough()`.
        After an exception, the pool must be closed.
        """
        try:
            asyncio.run_coroutine_threadsafe(self._sample(episode, new, on_group, enough), self._loop).result()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def close(self) -> None:
        """Cancels the episodes that are under way. No call to a replica starts after this has returned."""
        self._closing.set()
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
        self._replica_threads.shutdown()

    def _run_until_closed(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    def _check_wanted(self) -> None:
        self._check_stop()
        if self._closing.is_set():
            raise SamplingAbandoned

    async def _sample(
        self, episode: EpisodeFunction, new: Mapping[int, SeededGroup], on_group: OnGroup, enough: Callable[[], bool]
    ) -> None:
        def hand_over() -> bool:
            """Hands over the groups that have ended, and says whether they are enough."""
            if self._errors:
                raise self._errors[0]
            while self._ended and not enough():
                on_group(*self._ended.popleft())
            return enough()

        for key, group in new.items():
            self._start(episode, key, group)
        busy = self._dispatcher.needed_schedulers
        async with asyncio.TaskGroup() as services:
            # Tasks start in order, so every new episode has made its first request before a replica is served.
            for scheduler in busy:
                services.create_task(scheduler.serve(hand_over))
            while not hand_over():
                self._check_wanted()
                self._has_news.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), _POLL_S)
            for scheduler in busy:
                scheduler.wake()

    def _start(self, episode: EpisodeFunction, key: int, seeded: SeededGroup) -> None:
        prompt, seeds = seeded
        group = _GroupUnderWay(key, self._dispatcher.begin(len(seeds)))

        async def play(index: int, seed: int) -> None:
            try:
                async with self._turn:
                    with group.policy.running_episode():
                        played = await episode(group.policy, prompt, seed)
                    self._record(group, index, played)
            except BaseException as error:  # also a panic in Rust. After `close`, nobody reads the cancellations.
                self._errors.append(error)
                self._has_news.set()

        for index, seed in enumerate(seeds):
            task = asyncio.create_task(play(index, seed))
            self._episodes.add(task)
            task.add_done_callback(self._episodes.discard)

    def _record(self, group: _GroupUnderWay, index: int, episode: Episode) -> None:
        group.ended[index] = episode
        if len(group.ended) == group.policy.episodes:
            self._dispatcher.end(group.policy)
            self._ended.append((group.key, [group.ended[number] for number in range(len(group.ended))]))
            self._has_news.set()


def sample_episodes(
    replicas: Sequence[Replica],
    episode: EpisodeFunction,
    groups: Sequence[SeededGroup],
    on_group: OnGroup,
    check_stop: Callable[[], None],
    dp: int = 1,
    concurrency: int | None = None,
    capacity: int | None = None,
) -> None:
    """Plays every episode to its end in a pool of their own. `on_group` gets a group's index as its key."""
    unended = set(range(len(groups)))

    def hand_over(index: int, group: Group) -> None:
        unended.remove(index)
        on_group(index, group)

    with closing(EpisodePool(replicas, check_stop, dp, concurrency, capacity)) as pool:
        pool.sample(episode, dict(enumerate(groups)), hand_over, lambda: not unended)
