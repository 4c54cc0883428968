"""Plays conversations on the samplers. Each goes on as soon as its own turn or reply is ready."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, as_completed, wait
from dataclasses import replace
from typing import Any

from postrain.cluster.engines import Engines
from postrain.errors import PostrainError
from postrain.samples import Decoding, Request
from postrain.tasks.environment import Conversation

_TOKENS_BETWEEN_LOOKS, _TOKENS_PER_CALL, _POLL_S = 4, 64, 0.2


def _in_a_thread(call: Callable[[], Any]) -> Future[Any]:
    """One that cannot keep the program alive if it hangs."""
    future = Future[Any]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Table:
    """The conversations of one replica."""

    def __init__(
        self, engines: Engines, replica: int, conversations: Sequence[Conversation], decoding: Decoding, timeout: float
    ) -> None:
        self._engines, self._replica, self._conversations = engines, replica, conversations
        self._decoding, self._timeout = decoding, timeout
        self._waiting: dict[int, tuple[Future[Any], Callable[[Any], bool], float]] = {}

    def _ask(self, number: int, call: Callable[[], Any], take: Callable[[Any], bool]) -> None:
        self._waiting[number] = _in_a_thread(call), take, time.monotonic() + self._timeout

    def _next_turns(self) -> dict[int, tuple[Request, Decoding]]:
        turns = {}
        for number, (future, take, deadline) in list(self._waiting.items()):
            conversation = self._conversations[number]
            if future.done():
                del self._waiting[number]
                try:
                    if take(future.result()):
                        turns[number] = conversation.request(), replace(self._decoding, max_tokens=conversation.room)
                except (Exception, SystemExit) as error:
                    conversation.fail(error)
            elif time.monotonic() > deadline:
                del self._waiting[number]
                conversation.fail(PostrainError(f"env.cls took more than env.timeout_s={self._timeout:g}."))
        return turns

    def play(self, ended: threading.Event) -> None:
        for number, conversation in enumerate(self._conversations):
            self._ask(number, conversation.reset, conversation.begin)
        sampling = 0
        self._engines.on_replica(self._replica, "clear")
        while sampling or self._waiting:
            if ended.is_set() or self._engines.cancelled():
                raise CancelledError
            if not sampling:
                wait([future for future, *_ in self._waiting.values()], _POLL_S, FIRST_COMPLETED)
            turns = self._next_turns()
            if sampling := sampling + len(turns):
                most = _TOKENS_BETWEEN_LOOKS if self._waiting else _TOKENS_PER_CALL
                for number, turn in self._engines.on_replica(self._replica, "advance", turns, most).items():
                    sampling, conversation = sampling - 1, self._conversations[number]
                    if conversation.add_turn(turn):
                        self._ask(number, conversation.step, conversation.add_reply)


def converse(engines: Engines, groups: Sequence[Sequence[Conversation]], decoding: Decoding, timeout: float) -> None:
    """A conversation stays on one replica, which has its earlier turns cached."""
    count, ended = len(engines.replicas), threading.Event()
    shares = [[conversation for group in groups[i::count] for conversation in group] for i in range(count)]
    with ThreadPoolExecutor(count) as threads:
        tables = [
            threads.submit(_Table(engines, i, share, decoding, timeout).play, ended) for i, share in enumerate(shares)
        ]
        try:
            for table in as_completed(tables):
                table.result()
        finally:
            ended.set()
