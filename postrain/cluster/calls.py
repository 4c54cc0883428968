"""Calls a set of actors, and turns whatever goes wrong into a message that names the actor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from postrain.cluster.faults import ActorLost, crash, out_of_memory
from postrain.cluster.host import Place
from postrain.cluster.pulse import last_beat
from postrain.errors import PostrainError, first_line
from postrain.signals import StopRequested

_POLL_S = 0.5
_ROLL_CALL_S = 2.0


@dataclass(frozen=True)
class Actor:
    name: str
    handle: Any
    slot: int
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


@dataclass(frozen=True)
class Wait:
    """Time is counted in polls, so that a job that was suspended as a whole does not take its actors for hung."""

    actors: Sequence[Actor]  # all of the job's
    timeout_s: float
    silence_s: float
    cancelled: Callable[[], bool] = lambda: False

    def finish(self, calls: Sequence[Call], fetch: bool = True) -> list[Any]:
        """The results in order, or references to them. The first failure is raised at once: others may wait for it."""
        waiting = {call.result: call for call in calls}
        results = {}
        waited = 0.0
        beats: dict[str, tuple[bytes | None, float]] = {}
        while waiting:
            if self.cancelled():
                raise StopRequested
            if ready := ray.wait(list(waiting), timeout=_POLL_S, fetch_local=fetch)[0]:
                call = waiting.pop(ready[0])
                results[call.result] = self._result(call) if fetch else call.result
                continue
            waited += _POLL_S
            for call in waiting.values():
                name = call.actor.name
                beat = last_beat(call.actor.place.pulse, min(self.silence_s, self.timeout_s))
                if name not in beats or beats[name][0] != beat:
                    beats[name] = beat, waited
                elif waited - beats[name][1] >= self.silence_s:
                    sign = f"it gave no sign of life for cluster.silence_s={self.silence_s:g}"
                    raise self._lost(f"{name} froze during {call.method}: {sign}.", [name])
            if waited >= self.timeout_s:
                late = [call.actor.name for call in waiting.values()]
                limit = f"{call.method} within cluster.timeout_s={self.timeout_s:g}"
                raise self._lost(f"{', '.join(late)} did not finish {limit}.", late)
        return [results[call.result] for call in calls]

    def _lost(self, message: str, names: list[str], kind: type[ActorLost] = ActorLost) -> ActorLost:
        log = next(actor.log for actor in self.actors if actor.name == names[0])
        return kind(f"{message}\nSee {log}.", names)

    def _result(self, call: Call) -> Any:
        try:
            return ray.get(call.result, timeout=self.timeout_s)
        except ray.exceptions.RayError as error:
            cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):  # more than once for an argument from another actor
            cause = cause.cause
        if not isinstance(cause, PostrainError):
            cause = crash(call.actor.name, call.method, f"{type(cause).__name__}: {first_line(cause)}")
        if isinstance(cause, ActorLost):  # a rank also fails when its peer has died, and often says so first
            raise self._deaths(call.method) or self._lost(str(cause), sorted(cause.names), type(cause)) from None
        raise cause from None

    def _deaths(self, method: str) -> PostrainError | None:
        asked = {call.result: call.actor.name for call in ask(self.actors, "roll_call")}
        reasons = {}
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_ROLL_CALL_S)[0]:
            try:
                ray.get(answer)
            except ray.exceptions.OutOfMemoryError as error:
                return out_of_memory(asked[answer], method, first_line(error))
            except ray.exceptions.RayError as error:
                reasons[asked[answer]] = _reason(error)
        names = sorted(reasons)
        return self._lost(f"{', '.join(names)} died during {method}: {reasons[names[0]]}", names) if names else None


def _reason(error: Exception) -> str:
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "it cannot be reached."
    text = str(error).strip()
    if "connection error" in text:  # Ray then spends a paragraph on guesses
        return "its process was killed, or crashed."
    return text.splitlines()[-1][:300]
