"""The functions of `env.tools`: their schemas for the chat template, and their replies to the model's calls."""

import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import pydantic

from postrain.config import EnvConfig, listed
from postrain.errors import PostrainError, first_line
from postrain.support.redaction import redacted
from postrain.tasks import user_code
from postrain.tasks.user_calls import awaited, ended, in_a_thread
from postrain.tasks.user_modules import Snapshot

CALLS = "tools/calls"
MALFORMED = "tools/malformed"
ERRORS = "tools/errors"
TIMEOUTS = "tools/timeouts"
_LAX = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolReply(NamedTuple):
    """What the model is told. `fault` is the metric that counts what went wrong, if anything did."""

    text: str
    fault: str | None = None


class _Tool:
    """One function. Its arguments are checked against its type hints, and converted as pydantic does."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        from transformers.utils import get_json_schema

        self.function = function
        if not inspect.isroutine(function):
            raise PostrainError(f"env.tools: {name} must be a function.")
        parameters = inspect.signature(function).parameters.values()
        if odd := [each for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
            raise PostrainError(f"env.tools: the model names each argument of {name}, and so cannot pass {odd[0]}.")
        try:
            self.schema = get_json_schema(function)
            self.schema["function"]["name"] = name.rpartition(":")[2]
            hints = get_type_hints(function)
            # A field cannot have every name that a parameter can, such as `json` or `_id`.
            fields: dict[str, Any] = {
                f"field_{number}": (
                    hints[each.name],
                    pydantic.Field(... if each.default is each.empty else None, alias=each.name),
                )
                for number, each in enumerate(parameters)
            }
            self._arguments = pydantic.create_model("Arguments", __config__=_LAX, **fields)
        except Exception as error:  # transformers has classes of its own for these
            raise PostrainError(
                f"env.tools: {name} needs a type hint for each parameter, and a docstring that describes each under "
                f"'Args:'. {first_line(error)}"
            ) from None

    def keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments in their parameters' types. Raises `pydantic.ValidationError` for wrong ones."""
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return {str(fields[name].alias): getattr(checked, name) for name in checked.model_fields_set}


def _as_text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)


class Toolbox:
    """Runs calls in threads of their own, and async functions on one event loop. No call can raise or hang."""

    def __init__(self, config: EnvConfig) -> None:
        self._timeout_s = config.timeout_s
        names = listed(config.tools)
        snapshots = {folder: Snapshot(folder) for folder in map(user_code.folder_of, names)}  # tools share their module
        self._tools: dict[str, _Tool] = {}
        for name in names:
            function = user_code.load(name, "env.tools", snapshots[user_code.folder_of(name)])
            if (short := name.rpartition(":")[2]) in self._tools:
                raise PostrainError(f"env.tools has two functions named {short}, which the model cannot tell apart.")
            self._tools[short] = _Tool(name, function)
        self.schemas = [tool.schema for tool in self._tools.values()]

    def unreadable(self) -> ToolReply:
        """Returns the reply to a call that the parser could not read, or left out for its name."""
        return ToolReply(f"Error: a tool call could not be read. The tools are: {', '.join(self._tools)}.", MALFORMED)

    async def reply(self, name: str, arguments: Any) -> ToolReply:
        """Makes one call of the model's."""
        if (tool := self._tools.get(name)) is None:
            return ToolReply(f"Error: there is no tool {name:.80}. The tools are: {', '.join(self._tools)}.", MALFORMED)
        if not isinstance(arguments, dict):
            return ToolReply(f"Error: the arguments of {name} are not a JSON object.", MALFORMED)
        try:
            keywords = tool.keywords(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return ToolReply(f"Error: wrong arguments for {name}. {'; '.join(faults):.300}", MALFORMED)
        return await self._run(name, tool, keywords)

    async def _run(self, name: str, tool: _Tool, keywords: dict[str, Any]) -> ToolReply:
        late = PostrainError(f"Error: {name} took more than {self._timeout_s:g} seconds.")
        call = in_a_thread(lambda: _as_text(awaited(tool.function(**keywords), self._timeout_s, late)))
        await ended(call, self._timeout_s)
        error = call.exception() if call.done() else late
        if error is late:
            return ToolReply(str(late), TIMEOUTS)
        if error is not None:
            return ToolReply(f"Error: {type(error).__name__}: {redacted(str(error)):.300}", ERRORS)
        return ToolReply(call.result())

    async def replies(self, calls: list[dict[str, Any]]) -> list[ToolReply]:
        """Makes the calls of one turn. A later call may depend on an earlier one, so they run in order."""
        return [await self.reply(call["function"]["name"], call["function"]["arguments"]) for call in calls]
