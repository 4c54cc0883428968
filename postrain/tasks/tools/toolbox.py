"""The functions of `env.tools`: their schemas for the chat template, and their replies to the model's calls."""

import threading
from typing import Any

from postrain.config import EnvConfig, listed
from postrain.errors import PostrainError
from postrain.tasks.tools.tool import ERRORS, MALFORMED, TIMEOUTS, ToolReply, ToolSetup
from postrain.tasks.user_calls import ended, in_a_thread
from postrain.tasks.workers.messages import Job, Lost, snapshots_for
from postrain.tasks.workers.pool import Pool

_PLACE = "tools"  # all calls go to one process, so that tools can share their modules' state
_SPARE_WORKERS = 4  # for the calls that were under way when one of them froze or ended that process


class Toolbox:
    """Has a worker process make the calls, so that none can end or hold up the run. `close` ends that process."""

    def __init__(self, config: EnvConfig) -> None:
        self._timeout_s = config.timeout_s
        names = listed(config.tools)
        self._names = [name.rpartition(":")[2] for name in names]
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise PostrainError(f"env.tools has two functions named {twice[0]}, which the model cannot tell apart.")
        self._pool = Pool(ToolSetup(names, snapshots_for(names)), _SPARE_WORKERS, first_place=_PLACE)
        self.schemas: list[dict[str, Any]] = self._pool.descriptions

    def close(self) -> None:
        self._pool.close()

    def unreadable(self) -> ToolReply:
        """Returns the reply to a call that the parser could not read, or left out for its name."""
        return ToolReply(f"Error: a tool call could not be read. The tools are: {', '.join(self._names)}.", MALFORMED)

    async def replies(self, calls: list[dict[str, Any]]) -> list[ToolReply]:
        """Makes the calls of one turn. A later call may depend on an earlier one, so they run in order."""
        return [await self._reply(call["function"]["name"], call["function"]["arguments"]) for call in calls]

    async def _reply(self, name: str, arguments: Any) -> ToolReply:
        if name not in self._names:
            return ToolReply(f"Error: there is no tool {name:.80}. The tools are: {', '.join(self._names)}.", MALFORMED)
        if not isinstance(arguments, dict):
            return ToolReply(f"Error: the arguments of {name} are not a JSON object.", MALFORMED)
        job = Job(self._names.index(name), arguments, self._timeout_s)
        abandoned = threading.Event()
        try:
            await ended(call := in_a_thread(lambda: self._pool.call_shared(_PLACE, abandoned, job)), None)
        finally:
            abandoned.set()
        if isinstance(result := call.result().result, Lost):
            return ToolReply(f"Error: {name} {result.reason}.", TIMEOUTS if result.late else ERRORS)
        return result
