"""A reward function as a worker holds it: imported, called in its own form, and with its results checked."""

import asyncio
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from postrain.config import JudgeConfig
from postrain.errors import PostrainError, suggest
from postrain.support.redaction import redacted
from postrain.tasks import user_code
from postrain.tasks.builtin_rewards.functions import BUILT_IN
from postrain.tasks.builtin_rewards.judge import JUDGE, Judge
from postrain.tasks.scoring.arguments import JUDGE_SIGNATURE, LOGGERS, Arguments, Signature, signature_of
from postrain.tasks.user_modules import Snapshot
from postrain.tasks.workers.messages import Setup

# A sample's floats and notes, of which "score" is its reward unless the function does not apply; or what went wrong.
Outcome = dict[str, Any] | str


class Calls(NamedTuple):
    """What a function is asked in one job: one call for so many samples, or in verl's form a call for each."""

    arguments: list[Arguments]
    samples: int


@dataclass(frozen=True)
class RewardSetup(Setup):
    key = "reward.fn"
    stall_advice = (
        "That time counts against their own timeouts. Move what blocks into asyncio.to_thread, or set "
        "reward.concurrency to reward.workers, which gives each call a process to itself."
    )
    judge: JudgeConfig
    timeout_s: float

    def load(self, name: str, snapshot: Snapshot | None) -> "Function":
        return Function(name, snapshot, self)


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # text, arrays and tensors each raise their own
        return False


def _outcome(value: Any, logged: dict[str, Any]) -> Outcome:
    returned = {} if value is None else value if isinstance(value, Mapping) else {"score": value}
    if value is not None and not is_number(returned.get("score")):
        return f"returned {redacted(repr(value)):.60}, not a finite number"
    items = {**logged, **returned}.items()
    return {str(key): float(item) if is_number(item) else _note(item) for key, item in items if item is not None}


def _note(value: Any) -> Any:
    """Returns a list or a dictionary as JSON can hold it, and anything else as text."""
    if isinstance(value, list | tuple | dict):
        with suppress(TypeError, ValueError):
            return redacted(json.loads(json.dumps(value, default=str, allow_nan=False)))
    return redacted(str(value))


class _Log:
    """Takes what one call hands to TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def of_sample(self, index: int) -> dict[str, Any]:
        logged = {name: values[index] for name, values in self._columns.items() if index < len(values)}
        logged |= {name: sum(values) / len(values) for name, values in self._metrics.items()}
        return {"logged_score" if name == "score" else name: value for name, value in logged.items()}


class Function:
    """One imported reward function. A call returns an outcome for each sample, or why it failed as a whole."""

    def __init__(self, name: str, snapshot: Snapshot | None, setup: RewardSetup) -> None:
        self._name = name
        self._snapshot = snapshot
        self._call: Callable[..., Any]
        if name == JUDGE:
            self._call = Judge(setup.judge, setup.timeout_s)
            self.signature = JUDGE_SIGNATURE
            return
        if name not in BUILT_IN and snapshot is None:
            hint = suggest(name, [*BUILT_IN, JUDGE])
            raise PostrainError(f"reward.fn={name} is neither file.py:function nor built in. {hint}")
        if name == "math":
            import_module("math_verify")  # which takes most of a second, and should not count against a call
        self._call = BUILT_IN.get(name) or user_code.load(name, "reward.fn", snapshot)
        self.signature = signature_of(name, self._call, user_code.words_of(name, snapshot) if snapshot else set())

    def describe(self) -> Signature:
        return self.signature

    def call(self, calls: Calls, runner: asyncio.Runner) -> list[Outcome] | str:
        """Calls the function outside of any event loop, so that it may start its own."""
        log = _Log()
        try:
            values = self._begin(calls.arguments, log)
            if inspect.isawaitable(values[0]):
                values = runner.run(_all(values))
        except (Exception, SystemExit) as error:
            return self._raised(error)
        return self._outcomes(values, calls.samples, log)

    async def call_beside_others(self, calls: Calls) -> list[Outcome] | str:
        """Calls an async function on the event loop that is running."""
        log = _Log()
        try:
            values = await _all(self._begin(calls.arguments, log))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return self._raised(error)
        return self._outcomes(values, calls.samples, log)

    def _begin(self, calls: list[Arguments], log: _Log) -> list[Any]:
        wanted = self.signature.extras & (self.signature.accepted or self.signature.extras)
        loggers = {name: getattr(log, name) for name in LOGGERS if name in wanted and self.signature.form == "trl"}
        if self._snapshot:
            self._snapshot.activate()
        return [self._call(**loggers | arguments) for arguments in calls]

    def _raised(self, error: BaseException) -> str:
        return f"raised {user_code.describe(error, self._name)}"

    def _outcomes(self, values: Any, count: int, log: _Log) -> list[Outcome] | str:
        if not self.signature.takes_one_sample:
            values = values[0].tolist() if hasattr(values[0], "tolist") else values[0]
        if not isinstance(values, list | tuple) or len(values) != count:
            return f"must return a list of {count} numbers, not {redacted(repr(values)):.80}"
        return [_outcome(value, log.of_sample(index)) for index, value in enumerate(values)]


async def _all(awaitables: list[Any]) -> list[Any]:
    return await asyncio.gather(*awaitables)
