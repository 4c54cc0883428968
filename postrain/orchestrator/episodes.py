"""Plays conversations on the samplers. Each goes on as soon as its own turn or reply is ready."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import replace
from typing import Any

from postrain.cluster.engines import Engines
from postrain.errors import PostrainError
from postrain.monitor.console import say
from postrain.samples import Decoding, Request
from postrain.signals import StopRequested
from postrain.tasks.environments.calls import in_a_thread
from postrain.tasks.environments.conversation import Conversation

_TOKENS_BETWEEN_LOOKS = 4
_TOKENS_PER_CALL = 64
_POLL_S = 0.2


class _Failures:
    """Reports a batch's first failure at once, and ends a run whose `step` has only ever failed."""

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self._count = 0
        self._in_step = 0
        self._lock = threading.Lock()

    def record(self, conversation: Conversation) -> None:
        with self._lock:
            self._count += 1
            self._in_step += conversation.has_turns
            if self._count == 1:
                say(f"An episode has failed, and is left out. {conversation.failure}")
            # The shortest turns end first, and may be the only ones that `step` fails on. So a few prove nothing.
            if conversation.is_hopeless(self._in_step / self._episodes):
                raise PostrainError(
                    f"env.cls has failed in {self._in_step} of {self._episodes} episodes, and its step has not "
                    f"worked once. {conversation.failure}"
                )


class _ReplicaScheduler:
    """Moves the conversations of one replica between the sampler and their environments."""

    def __init__(self, engines: Engines, replica: int, decoding: Decoding, timeout: float, failures: _Failures) -> None:
        self._engines = engines
        self._replica = replica
        self._decoding = decoding
        self._timeout = timeout
        self._failures = failures
        self._waiting: dict[int, tuple[Future[Any], float]] = {}

    def _ask(self, number: int, call: Callable[[], Any]) -> None:
        self._waiting[number] = in_a_thread(call), time.monotonic() + self._timeout

    def _next_turns(self, conversations: Sequence[Conversation]) -> dict[int, tuple[Request, Decoding]]:
        turns = {}
        for number, (call, deadline) in list(self._waiting.items()):
            if call.done() or time.monotonic() > deadline:
                del self._waiting[number]
                conversation = conversations[number]
                if conversation.take(call):
                    turns[number] = conversation.request(), replace(self._decoding, max_tokens=conversation.room)
                elif conversation.failure:
                    self._failures.record(conversation)
        return turns

    def run(self, conversations: Sequence[Conversation], ended: threading.Event) -> None:
        for number, conversation in enumerate(conversations):
            self._ask(number, conversation.reset)
        sampling = 0
        self._engines.on_replica(self._replica, "clear")
        while sampling or self._waiting:
            if ended.is_set() or self._engines.cancelled():
                raise StopRequested
            if not sampling:
                wait([call for call, _ in self._waiting.values()], _POLL_S, FIRST_COMPLETED)
            turns = self._next_turns(conversations)
            if sampling := sampling + len(turns):
                most = _TOKENS_BETWEEN_LOOKS if self._waiting else _TOKENS_PER_CALL
                for number, turn in self._engines.on_replica(self._replica, "advance", turns, most).items():
                    sampling -= 1
                    conversation = conversations[number]
                    if conversation.add_turn(turn):
                        if notice := conversation.notice_of_marks():
                            say(notice)
                        self._ask(number, conversation.step)


def converse(engines: Engines, groups: Sequence[Sequence[Conversation]], decoding: Decoding, timeout: float) -> None:
    """Plays the conversations to their ends. Each stays on one replica, which has its earlier turns cached."""
    count = len(engines.replicas)
    ended = threading.Event()
    failures = _Failures(sum(map(len, groups)))
    shares = [[conversation for group in groups[i::count] for conversation in group] for i in range(count)]
    with ThreadPoolExecutor(count) as threads:
        replicas = [
            threads.submit(_ReplicaScheduler(engines, i, decoding, timeout, failures).run, share, ended)
            for i, share in enumerate(shares)
        ]
        try:
            for replica in as_completed(replicas):
                replica.result()
        finally:
            ended.set()
