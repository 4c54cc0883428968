"""Runs a batch's episodes at once, and turns their `policy.sample` calls into batched calls of the samplers."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from postrain.cluster.samplers import Replica
from postrain.orchestrator.episodes import EpisodeFunction
from postrain.samples import Completion, Decoding, Request
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.summary import Group

# How many tokens a replica decodes before it looks for new requests, if none of its own ends sooner.
_STEPS_WHILE_EPISODES_WAIT = 4  # for an environment, whose reply brings a request
_STEPS_OTHERWISE = 64
_POLL_S = 0.2

SeededGroup = tuple[Prompt, Sequence[int]]  # a prompt, and the seed of each episode on it


class SamplingAbandoned(Exception):
    """Nobody wants this batch any more."""


class ReplicaScheduler:
    """Collects the requests of the episodes on one replica, and keeps the replica decoding them.

    Requests that become ready together go to vLLM together and in order. All single turns are ready at the start, so
    vLLM forms the same batches every time, and on a CPU such a run repeats bit for bit.
    """

    def __init__(self, replica: Replica, threads: ThreadPoolExecutor, check_stop: Callable[[], None]) -> None:
        self._replica = replica
        self._threads = threads
        self._check_stop = check_stop
        self._numbers = itertools.count()
        self._unsent: dict[int, tuple[Request, Decoding]] = {}
        self._unanswered: dict[int, asyncio.Future[Completion]] = {}
        self._has_requests = asyncio.Event()
        self._running_episodes = 0

    async def run_episode(self, episode: EpisodeFunction, prompt: Prompt, seed: int, group: int) -> Episode:
        """Plays one episode. `group` counts the groups of this replica."""
        self._running_episodes += 1
        try:
            return await episode(_GroupPolicy(self, group), prompt, seed)
        finally:
            self._running_episodes -= 1

    async def sample(self, request: Request, decoding: Decoding) -> Completion:
        number = next(self._numbers)
        self._unsent[number] = request, decoding
        self._unanswered[number] = asyncio.get_running_loop().create_future()
        self._has_requests.set()
        return await self._unanswered[number]

    async def serve(self) -> None:
        """Keeps the replica decoding while there are requests, until this coroutine is cancelled."""
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._threads, self._replica.clear, self._check_stop)
        while await self._has_requests.wait():
            new = self._unsent
            self._unsent = {}
            all_are_sampling = len(self._unanswered) >= self._running_episodes
            steps = _STEPS_OTHERWISE if all_are_sampling else _STEPS_WHILE_EPISODES_WAIT
            ended = await loop.run_in_executor(self._threads, self._replica.generate, new, steps, self._check_stop)
            for number, completion in ended.items():
                if not (answer := self._unanswered.pop(number)).cancelled():  # an agent may stop waiting
                    answer.set_result(completion)
            if not self._unanswered:
                self._has_requests.clear()
            await asyncio.sleep(0)  # so that those episodes end, or ask again, before the next call


@dataclass(frozen=True)
class _GroupPolicy:
    """The `SamplingPolicy` of one group's episodes, whose requests all go to the same data-parallel rank."""

    scheduler: ReplicaScheduler
    group: int

    async def sample(self, ids: list[int], decoding: Decoding, seed: int) -> Completion:
        return await self.scheduler.sample(Request(ids, seed, self.group), decoding)


def sample_episodes(
    replicas: Sequence[Replica],
    episode: EpisodeFunction,
    groups: Sequence[SeededGroup],
    on_group: Callable[[int, Group], None],
    check_stop: Callable[[], None],
) -> None:
    """Plays every episode to its end, and calls `on_group` with a group's index and episodes as soon as it has ended.

    The groups go to the replicas in turn, and to each replica's data-parallel ranks in turn. A group stays on its rank,
    which has its prompt and its earlier turns cached. `check_stop` is called now and then, and raises to end the
    sampling. No call to a replica starts after this function has returned or raised.
    """
    left = threading.Event()

    def check_wanted() -> None:
        check_stop()
        if left.is_set():
            raise SamplingAbandoned

    # The event loop has a thread of its own, since the caller's may have one already, as in a notebook.
    with ThreadPoolExecutor(len(replicas)) as replica_threads, ThreadPoolExecutor(1) as loop_thread:
        schedulers = [ReplicaScheduler(replica, replica_threads, check_wanted) for replica in replicas[: len(groups)]]
        try:
            loop_thread.submit(asyncio.run, _run(schedulers, episode, groups, on_group, check_wanted)).result()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            left.set()


async def _run(
    schedulers: Sequence[ReplicaScheduler],
    episode: EpisodeFunction,
    groups: Sequence[SeededGroup],
    on_group: Callable[[int, Group], None],
    check_stop: Callable[[], None],
) -> None:
    async def hand_over(index: int, episodes: Sequence[asyncio.Task[Episode]]) -> None:
        await asyncio.wait(episodes)
        on_group(index, [each.result() for each in episodes])

    async def watch_for_stop() -> None:
        while True:
            check_stop()
            await asyncio.sleep(_POLL_S)

    async with asyncio.TaskGroup() as tasks:
        handovers = []
        for index, (prompt, seeds) in enumerate(groups):
            group, replica = divmod(index, len(schedulers))
            scheduler = schedulers[replica]
            episodes = [tasks.create_task(scheduler.run_episode(episode, prompt, seed, group)) for seed in seeds]
            handovers.append(tasks.create_task(hand_over(index, episodes)))
        # Tasks start in order, so every episode has made its first request before a replica is served.
        services = [tasks.create_task(scheduler.serve()) for scheduler in schedulers]
        services.append(tasks.create_task(watch_for_stop()))
        await asyncio.wait(handovers)
        for service in services:
            service.cancel()
