"""Calls an environment's methods, which may be async and may hang, without letting them hold up the run."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from postrain.errors import PostrainError

_LOOP_LOCK = threading.Lock()


def too_slow(where: str, method: str, timeout_s: float) -> PostrainError:
    return PostrainError(f"{where}: {method} took more than env.timeout_s={timeout_s:g}.")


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


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, so that a connection that one opens serves the next."""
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
