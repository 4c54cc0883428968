"""One function of `env.tools`, as the tools' process holds it."""

import asyncio
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

import pydantic

from postrain.errors import PostrainError, first_line
from postrain.support.redaction import redacted
from postrain.tasks import user_code
from postrain.tasks.user_calls import ended, in_a_thread
from postrain.tasks.user_modules import Snapshot
from postrain.tasks.workers.messages import Setup

CALLS = "tools/calls"
MALFORMED = "tools/malformed"
ERRORS = "tools/errors"
TIMEOUTS = "tools/timeouts"
_LAX = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class ToolReply(NamedTuple):
    """What the model is told. `fault` is the metric that counts what went wrong, if anything did."""

    text: str
    fault: str | None = None


@dataclass(frozen=True)
class ToolSetup(Setup):
    key = "env.tools"
    stall_advice = "Make an async tool that blocks a plain function."

    def load(self, name: str, snapshot: Snapshot | None) -> "Tool":
        return Tool(name, user_code.load(name, self.key, snapshot))


def _as_text(result: Any) -> str:
    return json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)


def _described(error: BaseException) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return f"{type(error).__name__}: {redacted(str(error))}"


class Tool:
    """A call's arguments are checked against the function's type hints, and converted as pydantic does."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._short_name = name.rpartition(":")[2]
        self._function = function
        if not inspect.isroutine(function):
            raise PostrainError(f"env.tools: {name} must be a function.")
        parameters = inspect.signature(function).parameters.values()
        if odd := [each for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
            raise PostrainError(f"env.tools: the model names each argument of {name}, and so cannot pass {odd[0]}.")
        try:
            hints = get_type_hints(function)
            fields: dict[str, Any] = {}
            for number, each in enumerate(parameters):  # a field cannot have every name, such as `json` or `_id`
                field = pydantic.Field(... if each.default is each.empty else None, alias=each.name)
                fields[f"field_{number}"] = hints.get(each.name, Any), field
            self._arguments = pydantic.create_model("Arguments", __config__=_LAX, **fields)
        except Exception as error:
            raise PostrainError(f"env.tools: the type hints of {name} cannot be used. {first_line(error)}") from None

    def describe(self) -> dict[str, Any]:
        """Returns the function's schema, in OpenAI's form."""
        from transformers.utils import get_json_schema

        try:
            schema = get_json_schema(self._function)
        except Exception as error:  # transformers has classes of its own for these
            raise PostrainError(
                f"env.tools: {self._name} needs a type hint for each parameter, and a docstring that describes each "
                f"under 'Args:'. {first_line(error)}"
            ) from None
        schema["function"]["name"] = self._short_name
        return schema

    def call(self, arguments: dict[str, Any], runner: asyncio.Runner) -> ToolReply:
        return runner.run(self.call_beside_others(arguments))

    async def call_beside_others(self, arguments: dict[str, Any]) -> ToolReply:
        """Calls a plain function in a thread of its own, and awaits an async one."""
        try:
            checked = self._arguments.model_validate(arguments)
        except Exception as error:  # a type of the user's can raise anything
            return ToolReply(f"Error: wrong arguments for {self._short_name}. {_described(error):.300}", MALFORMED)
        fields = self._arguments.model_fields
        keywords = {str(fields[name].alias): getattr(checked, name) for name in checked.model_fields_set}
        try:
            await ended(call := in_a_thread(lambda: self._function(**keywords)), None)
            result = call.result()
            return ToolReply(_as_text(await result if inspect.isawaitable(result) else result))
        except BaseException as error:
            return ToolReply(f"Error: {_described(error):.300}", ERRORS)
