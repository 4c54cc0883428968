"""Calls the user's code, which may be async and may hang, without letting it hold up the run."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import Any

from postrain.errors import PostrainError

_LOOP_LOCK = threading.Lock()


def in_a_thread(call: Callable[[], Any]) -> Future[Any]:
    """Starts a call in a thread that cannot keep the program alive if it hangs."""
    future = Future[Any]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def ended(call: Future[Any], timeout_s: float | None) -> None:
    """Waits until a call has ended or its time is up. It raises nothing that the call did.

    A user's method may raise `SystemExit` or `CancelledError`, which must fail its episode and not the event loop.
    """
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, after the time limit
            loop.call_soon_threadsafe(done.set)

    call.add_done_callback(wake)
    with suppress(TimeoutError):
        await asyncio.wait_for(done.wait(), timeout_s)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that runs all of the user's async methods, so that a connection of one call serves the next."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, SystemExit | None]:
    """A `SystemExit` that reached the event loop would end it, for all episodes."""
    try:
        return await coroutine, None
    except SystemExit as error:
        return None, error


def awaited(value: Any, timeout_s: float, late: PostrainError) -> Any:
    """Returns what an async method gives, or the value itself. At the time limit, cancels it and raises `late`."""
    if not inspect.iscoroutine(value):
        return value
    with _LOOP_LOCK:
        loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(_outcome(value), loop)
    if not wait([future], timeout_s).done and future.cancel():
        raise late
    result, error = future.result()
    if error:
        raise error
    return result
