"""Typed remote calls. A call is written as a lambda, which mypy checks against the class that runs in the actor:

    calls = call_engines(trainers, lambda rank: rank.finish_save(wait=True))  # list[Call[bool]]

The driver imports `Trainer` and `Sampler` only for type checking, so it loads neither Megatron-Core nor vLLM.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from postrain.cluster.host import Host, Place


@dataclass(frozen=True)
class Actor[Engine]:
    """One process, whose `Host` holds one rank of an engine: a `Trainer` or a `Sampler`."""

    name: str
    handle: Any  # Ray's
    slot: int  # in the placement group
    place: Place
    log: Path


@dataclass(frozen=True)
class Call[Result]:
    """A remote call that has been started. `Wait.finish` gets its result."""

    actor: Actor[Any]
    method: str
    reference: Any  # to Ray's object that will hold the result


class Invocation(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder:
    def __getattr__(self, method: str) -> Callable[..., Invocation]:
        return lambda *args, **kwargs: Invocation(method, args, kwargs)


def record(call: Callable[[Any], Any]) -> Invocation:
    """Returns the method and the arguments of the one call that a lambda makes."""
    return call(_Recorder())


def call_engines[Engine, Result](
    actors: Iterable[Actor[Engine]], call: Callable[[Engine], Result]
) -> list[Call[Result]]:
    """Starts the same call on each actor's engine."""
    method, args, kwargs = record(call)
    return [Call(actor, method, actor.handle.call.remote(method, *args, **kwargs)) for actor in actors]


def call_hosts[Result](actors: Iterable[Actor[Any]], call: Callable[[Host], Result]) -> list[Call[Result]]:
    """Starts the same call on each actor's `Host`."""
    method = record(call).method
    return [Call(actor, method, call_handle(actor.handle, call)) for actor in actors]


def call_handle(handle: Any, call: Callable[[Host], object]) -> Any:
    """Starts a call on a `Host` that has no place yet, and returns Ray's reference to its result."""
    method, args, kwargs = record(call)
    return getattr(handle, method).remote(*args, **kwargs)
