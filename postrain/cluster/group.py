"""Calls a set of actors, and turns whatever goes wrong into a message that names the actor."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from postrain.cluster.host import Place
from postrain.errors import PostrainError

_POLL_S = 0.5


@dataclass(frozen=True)
class Actor:
    name: str
    handle: Any
    place: Place
    log: Path


@dataclass(frozen=True)
class Call:
    actor: Actor
    method: str
    result: Any  # a Ray object reference


def start(actors: Iterable[Actor], method: str, *args: Any) -> list[Call]:
    """Calls a method of each actor's engine. An argument that is a `Call.result` goes from actor to actor."""
    return [Call(actor, method, actor.handle.call.remote(method, *args)) for actor in actors]


def ask(actors: Iterable[Actor], method: str, *args: Any) -> list[Call]:
    """Calls a method of each actor's `Host`."""
    return [Call(actor, method, getattr(actor.handle, method).remote(*args)) for actor in actors]


def finish(calls: Sequence[Call], timeout: float, cancelled: threading.Event) -> list[Any]:
    """The results, in order. The first failure is raised at once, as the other ranks may be waiting for that one."""
    waiting, results = {call.result: call for call in calls}, {}
    deadline = time.monotonic() + timeout
    while waiting:
        if cancelled.is_set():
            raise CancelledError
        if ready := ray.wait(list(waiting), timeout=_POLL_S)[0]:
            results[ready[0]] = _result(waiting.pop(ready[0]))
        elif time.monotonic() > deadline:
            names = ", ".join(call.actor.name for call in waiting.values())
            late = next(iter(waiting.values()))
            raise PostrainError(
                f"{names} did not finish {late.method} within cluster.timeout_s={timeout:g}. See {late.actor.log}."
            )
    return [results[call.result] for call in calls]


def _result(call: Call) -> Any:
    actor = call.actor
    try:
        return ray.get(call.result)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        while isinstance(cause, ray.exceptions.RayTaskError):  # an argument's error, from another actor
            cause = cause.cause
        if isinstance(cause, PostrainError):
            raise PostrainError(str(cause)) from None
        with actor.log.open("a", encoding="utf-8") as log:
            log.write(f"{error.traceback_str}\n")
        summary = f"{type(cause).__name__}: {str(cause).strip()[:500]}"
        raise PostrainError(f"{actor.name} failed in {call.method}. {summary}\nSee {actor.log}.") from None
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1][:500]
        raise PostrainError(f"{actor.name} died during {call.method}. {reason}\nSee {actor.log}.") from None
