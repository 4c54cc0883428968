"""Waits for remote calls, and turns whatever goes wrong into a message that names the actor."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ray

from postrain import signals
from postrain.cluster.calls import Actor, Call, call_hosts
from postrain.cluster.faults import ActorLost, crash, out_of_memory
from postrain.cluster.pulse import last_beat
from postrain.errors import PostrainError, first_line

_POLL_S = 0.5
_ROLL_CALL_S = 2.0


@dataclass(frozen=True)
class Wait:
    """Waits for calls under the cluster's time limits, and raises `ActorLost` for an actor that dies, freezes or hangs.

    Time is counted in polls, so that a job that was suspended as a whole does not take its actors for hung.
    """

    actors: Sequence[Actor[Any]]  # all of the job's
    timeout_s: float
    silence_s: float
    check_stop: Callable[[], None] = lambda: None  # raises to end the wait

    def interruptible(self, check_stop: Callable[[], None] = signals.raise_if_pending) -> Self:
        """Returns a wait that a signal ends. It is for sampling and loading: an update or a save is always finished."""
        return replace(self, check_stop=check_stop)

    def for_loading(self) -> Self:
        """Returns a wait that ignores silence. An import from a slow file system can hold the GIL for minutes."""
        return replace(self.interruptible(), silence_s=math.inf)

    def finish[Result](self, calls: Sequence[Call[Result]]) -> list[Result]:
        """Returns the results in order. The first failure is raised at once, as other ranks may wait for that one."""
        results = {call.reference: self._result(call) for call in self._as_ended(calls, fetch=True)}
        return [results[call.reference] for call in calls]

    def as_arguments[Result](self, calls: Sequence[Call[Result]]) -> list[Result]:
        """Waits for the calls without fetching their results, and returns stand-ins to pass to other remote calls.

        Ray puts the result in a stand-in's place, so it goes from actor to actor.
        """
        for _ in self._as_ended(calls, fetch=False):
            pass
        return [call.reference for call in calls]

    def timed_out(self, calls: Sequence[Call[Any]]) -> ActorLost:
        """Returns the error for calls whose work has taken longer than `timeout_s`."""
        late = [call.actor.name for call in calls]
        limit = f"{calls[-1].method} within cluster.timeout_s={self.timeout_s:g}"
        return self._lost(f"{', '.join(late)} did not finish {limit}.", late)

    def _as_ended[Result](self, calls: Sequence[Call[Result]], fetch: bool) -> Iterator[Call[Result]]:
        waiting = {call.reference: call for call in calls}
        waited = 0.0
        beats: dict[str, tuple[bytes | None, float]] = {}  # each actor's last, and since when it has stood
        while waiting:
            self.check_stop()
            if ready := ray.wait(list(waiting), timeout=_POLL_S, fetch_local=fetch)[0]:
                yield waiting.pop(ready[0])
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
                raise self.timed_out(list(waiting.values()))

    def _lost(self, message: str, names: list[str], kind: type[ActorLost] = ActorLost) -> ActorLost:
        log = next(actor.log for actor in self.actors if actor.name == names[0])
        return kind(f"{message}\nSee {log}.", names)

    def _result[Result](self, call: Call[Result]) -> Result:
        try:
            return ray.get(call.reference, timeout=self.timeout_s)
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
        """Asks every actor for a sign of life, and returns an error that names those that are dead, if any."""
        asked = {call.reference: call.actor.name for call in call_hosts(self.actors, lambda host: host.roll_call())}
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
