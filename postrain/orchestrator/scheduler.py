"""Turns the `policy.sample` calls of one replica's episodes into batched calls of that replica."""

import asyncio
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from postrain.cluster.samplers import Replica
from postrain.samples import Completion, Decoding, Request, derive_seed
from postrain.tasks.sequences import continued

# How many tokens a replica decodes before it looks for new requests, if none of its own ends sooner.
_STEPS_WHILE_EPISODES_WAIT = 4  # for an environment, whose reply brings a request
_STEPS_OTHERWISE = 64


@dataclass
class _Call:
    """An episode's call of `policy.sample`. With carry-over, it may be answered in several stretches."""

    request: Request
    decoding: Decoding
    answer: asyncio.Future[Completion]
    so_far: Completion | None = None

    def add(self, stretch: Completion) -> Completion:
        self.so_far = continued(self.so_far, stretch) if self.so_far else stretch
        return self.so_far

    def rest(self) -> tuple[Request, Decoding]:
        """Returns the request for the tokens that are still missing."""
        if not self.so_far:
            return self.request, self.decoding
        ids = self.so_far.ids
        seed = derive_seed(self.request.seed, len(ids))  # the same seed would repeat the first stretch's random numbers
        request = replace(self.request, prompt_ids=self.request.prompt_ids + ids, seed=seed)
        return request, replace(self.decoding, max_tokens=self.decoding.max_tokens - len(ids))


class ReplicaScheduler:
    """Collects the requests of the episodes on one replica, and keeps the replica decoding them.

    Requests that become ready together go to vLLM together and in order. All single turns are ready at the start, so
    vLLM forms the same batches every time, unless groups have to wait for one of several replicas.
    """

    def __init__(self, replica: Replica, threads: ThreadPoolExecutor, check_stop: Callable[[], None]) -> None:
        self._replica = replica
        self._threads = threads
        self._check_stop = check_stop
        self._numbers = itertools.count()
        self._unanswered: dict[int, _Call] = {}
        self._unsent: set[int] = set()
        self._woken = asyncio.Event()
        self.running_episodes = 0  # which the dispatcher counts
        self.sampled_tokens = 0

    async def sample(self, request: Request, decoding: Decoding) -> Completion:
        number = next(self._numbers)
        call = _Call(request, decoding, asyncio.get_running_loop().create_future())
        self._unanswered[number] = call
        self._unsent.add(number)
        self.wake()
        return await call.answer

    def wake(self) -> None:
        """Makes `serve` look again for requests, and whether it has done enough."""
        self._woken.set()

    async def serve(self, enough: Callable[[], bool]) -> None:
        """Keeps the replica decoding until `enough()`. What is then under way is paused, for the next `serve`.

        It starts from an empty cache, so a paused request's context is computed again with the adapter of that time.
        """
        await self._call(lambda: self._replica.clear(self._check_stop))
        while not enough():
            if self._unanswered:
                await self._decode()
                await asyncio.sleep(0)  # so that the answered episodes end, or ask again, before the next call
            else:
                self._woken.clear()
                await self._woken.wait()
        await self._pause()

    async def _decode(self) -> None:
        new = {number: self._unanswered[number].rest() for number in sorted(self._unsent)}
        self._unsent = set()
        all_are_sampling = len(self._unanswered) >= self.running_episodes
        steps = _STEPS_OTHERWISE if all_are_sampling else _STEPS_WHILE_EPISODES_WAIT
        ended = await self._call(lambda: self._replica.generate(new, steps, self._check_stop))
        for number, stretch in ended.items():
            self._answer(number, self._add(number, stretch))

    async def _pause(self) -> None:
        sent = self._unanswered.keys() - self._unsent
        if any(not self._unanswered[number].answer.cancelled() for number in sent):
            stretches = await self._call(lambda: self._replica.pause(self._check_stop))
            for number, stretch in stretches.items():
                so_far = self._add(number, stretch)
                if so_far.finish_reason == "stop" or len(so_far.ids) == self._unanswered[number].decoding.max_tokens:
                    self._answer(number, so_far)
        self._unanswered = {number: call for number, call in self._unanswered.items() if not call.answer.cancelled()}
        self._unsent = set(self._unanswered)

    def _add(self, number: int, stretch: Completion) -> Completion:
        self.sampled_tokens += len(stretch.ids)
        return self._unanswered[number].add(stretch)

    def _answer(self, number: int, completion: Completion) -> None:
        if not (answer := self._unanswered.pop(number).answer).cancelled():  # an agent may stop waiting
            answer.set_result(completion)

    async def _call[T](self, blocking: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, blocking)
