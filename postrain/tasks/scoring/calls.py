"""Spreads one function's calls for a batch over the workers, and gives up on a function that never returns."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from functools import partial

from postrain.config import RewardConfig
from postrain.errors import PostrainError
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arguments import Binding, TrainerState
from postrain.tasks.scoring.arrivals import ArrivingGroups, survivors
from postrain.tasks.scoring.function import Calls
from postrain.tasks.summary import Group
from postrain.tasks.workers.messages import Job, Lost
from postrain.tasks.workers.pool import Call, Pool, Reply

_LOSSES_BEFORE_A_TEST = 2
_FALSE_ALARMS = 1e-4  # how often a test may end a run whose share of lost calls is only reward.max_failures


def failure_of(reply: Reply) -> str | None:
    """Returns why a call failed as a whole, if it did."""
    result = reply.result
    return result.reason if isinstance(result, Lost) else result if isinstance(result, str) else None


class Caller:
    """Calls one function for one batch. `close` abandons the calls that are still running."""

    def __init__(
        self,
        pool: Pool,
        function: int,
        binding: Binding,
        config: RewardConfig,
        state: TrainerState,
        groups: ArrivingGroups,
        warn: Callable[[str], None],
    ) -> None:
        self.binding = binding
        self.timeout = binding.timeout_s
        self.answered = 0  # samples, for which a call has returned or failed
        self._pool = pool
        self._function = function
        self._config = config
        self._state = state
        self._groups = groups
        self._warn = warn
        self._has_warned = False
        self._losses = 0  # in a row
        self._stop = threading.Event()
        self._most_calls = config.concurrency if binding.signature.is_async else config.workers
        # The judge's requests share one process, in which they back off together.
        processes = 1 if binding.signature.form == "judge" else config.workers
        self._shares = self._most_calls > processes
        self._places = itertools.cycle([(function, number) for number in range(processes)])
        self._threads = ThreadPoolExecutor(self._most_calls)

    def cancel(self) -> None:
        """Makes running and later calls raise `CancelledError`. Any thread may call it."""
        self._stop.set()

    def close(self) -> None:
        self.cancel()
        self._threads.shutdown(cancel_futures=True)

    def ask(self, worker: Call, episodes: Group, timeout: float | None = None) -> Reply:
        """Calls the function for these episodes on one worker, and waits for the reply."""
        calls = self.binding.calls(episodes, self._state)
        return worker(Job(self._function, Calls(calls, len(episodes)), timeout or self.timeout))

    def submit[T](self, task: Callable[[Call, Group], T], episodes: Group) -> Future[T]:
        """Runs a task whose calls all go to one worker. Only an async function's tasks share theirs."""

        def run() -> T:
            if self._shares:
                return task(partial(self._pool.call_shared, next(self._places), self._stop), episodes)
            with self._pool.lease(self._stop) as worker:
                return task(worker, episodes)

        return self._threads.submit(run)

    def call_each(self, units: Iterable[Group]) -> list[Reply]:
        """Makes one call for each list of episodes, as soon as `units` yields it and a worker is free."""
        replies: dict[int, Reply] = {}
        running: dict[Future[Reply], tuple[int, Group]] = {}

        def take_replies() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, unit = running.pop(future)
                replies[index] = future.result()
                self.answered += len(unit)
                self._observe(replies[index], unit[0])

        for index, unit in enumerate(units):
            while len(running) >= self._most_calls:
                take_replies()
            running[self.submit(self.ask, unit)] = index, unit
        while running:
            take_replies()
        return [replies[index] for index in range(len(replies))]

    def _observe(self, reply: Reply, episode: Episode) -> None:
        """Warns of a call that hung, and raises if calls keep getting lost and no test call returns either."""
        if not isinstance(lost := reply.result, Lost):
            self._losses = 0
            return
        what = f"reward.fn={self.binding.name} {lost.reason}, for {episode.prompt.where}."
        if lost.late and not self._has_warned:
            self._has_warned = True
            self._warn(f"{what} It is tried again. The limit of one call is reward.timeout_s={self.timeout:g}.")
        self._losses += 1
        if self._losses >= _LOSSES_BEFORE_A_TEST:
            if not self._ever_returns():
                advice = "Raise reward.timeout_s, or find where it hangs" if lost.late else "Find why it crashes"
                raise PostrainError(
                    f"No sample of this batch has a reward. {what}\n"
                    f"Further calls, from all over the batch, did not return either. {advice}, and resume the run."
                )
            self._losses = 0

    def _ever_returns(self) -> bool:
        """Tries a few of the smallest calls, so that a function that always hangs need not hang for every sample."""
        units = list(filter(None, map(survivors, self._groups.in_order())))
        if self.binding.signature.independent is not False:
            units = [[episode] for group in units for episode in group]
        tolerated = max(self._config.max_failures, 0.1)
        wanted = round(math.log(_FALSE_ALARMS, tolerated)) if tolerated < 1 else len(units)
        count = len(units) if len(units) <= 2 * wanted else wanted
        spread = [units[i * (len(units) - 1) // max(1, count - 1)] for i in range(count)]
        futures = [self.submit(self.ask, unit) for unit in spread]
        returned = any(not isinstance(future.result().result, Lost) for future in as_completed(futures))
        for future in futures:
            future.cancel()
        return returned
