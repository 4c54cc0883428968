"""OpenAI's forms of a chat completion's request, response and error, and which parameters an agent may set."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from postrain.errors import PostrainError
from postrain.tasks.chat.messages import Messages, call_arguments, checked_messages

Json = dict[str, Any]

# The run's own values replace these, so that the recorded logprobs are those of the policy that is trained.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}  # with the value for none
# These change no token.
_BOOKKEEPING = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are refused, but for the value that asks for nothing.
_CONSTRAINTS = {"logit_bias": {}, "response_format": {"type": "text"}, "top_logprobs": 0, "modalities": ["text"]}


class ApiError(Exception):
    """A refused request, with what OpenAI's clients expect to find in the answer."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class _Function(pydantic.BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: _Function


class ChatRequest(pydantic.BaseModel):
    """The parameters that the endpoint honours. `read_request` decides on the others."""

    model_config = pydantic.ConfigDict(extra="allow")

    messages: Messages
    model: str = "policy"
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    n: pydantic.PositiveInt = 1
    stop: list[str] | str = []
    logprobs: bool = False
    stream: bool = False
    stream_options: Json = {}
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    @pydantic.field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[Json]) -> list[Json]:
        """Checks the tools, and keeps them as they are written, since the model sees their keys in that order."""
        pydantic.TypeAdapter(list[_Tool]).validate_python(tools)
        return tools

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def overridden(self) -> Json:
        """The parameters that are set, and that the endpoint does not follow."""
        given = self.model_extra or {}
        found = {
            name: value for name, value in given.items() if name in _SAMPLING or _PENALTIES.get(name, value) != value
        }
        return found | ({"tool_choice": "required"} if self.tool_choice == "required" else {})


def _unsupported(name: str, reason: str) -> ApiError:
    return ApiError(f"postrain does not support {name}: {reason}.", "unsupported_parameter", name)


def read_request(body: bytes) -> ChatRequest:
    """Parses a request, with its messages in the form that chat templates read. Raises `ApiError` for a wrong one."""
    try:
        given = pydantic.TypeAdapter(Json).validate_json(body)
        if isinstance(given.get("tool_choice"), dict):
            raise _unsupported("tool_choice", "a forced call would not be the policy's own. Use auto")
        request = ChatRequest(**{name: value for name, value in given.items() if value is not None})
        request.messages = list(map(_with_parsed_calls, checked_messages(request.messages, "The request", "messages")))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"]))
        raise ApiError(f"{param or 'The body'}: {fault['msg']}.", "invalid_value", param or None) from None
    except PostrainError as error:
        raise ApiError(str(error), "invalid_value", "messages") from None
    for name, value in (request.model_extra or {}).items():
        if name in _CONSTRAINTS and value != _CONSTRAINTS[name]:
            raise _unsupported(name, "the policy samples freely, and only its own tokens' logprobs are recorded")
        if name not in {*_SAMPLING, *_PENALTIES, *_BOOKKEEPING, *_CONSTRAINTS}:
            raise _unsupported(name, "it does not know this parameter")
    return request


def _with_parsed_calls(message: Json) -> Json:
    """Gives a message's calls their arguments as objects, and its reasoning both names that templates read."""
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message = message | {"reasoning_content": reasoning, "reasoning": reasoning}
    calls = []
    for call in message.get("tool_calls", ()):
        if not isinstance(function := call.get("function"), dict) or not isinstance(function.get("name"), str):
            raise PostrainError("The request: each of a message's tool_calls needs a function with a name.")
        calls.append(call | {"function": function | {"arguments": call_arguments(function.get("arguments"))}})
    return message | {"tool_calls": calls} if calls else message


@dataclass(frozen=True)
class Choice:
    """One sampled answer to a request."""

    message: Json  # as `ParsedTurn` has it
    truncated: bool
    tokens: int
    logprobs: list[tuple[str, float]] | None  # each token's text and logprob, if the request asks for them


@dataclass(frozen=True)
class ChatResponse:
    choices: list[Choice]
    prompt_tokens: int


def _wire_message(message: Json) -> Json:
    wire: Json = {"role": "assistant", "content": message["content"]}
    if reasoning := message.get("reasoning_content"):
        wire |= {"reasoning_content": reasoning, "reasoning": reasoning}  # libraries know one name or the other
    if calls := message.get("tool_calls"):
        wire |= {"content": message["content"] or None, "tool_calls": list(map(_wire_call, calls))}
    return wire


def _wire_call(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


def _wire_choice(index: int, choice: Choice) -> Json:
    reason = "length" if choice.truncated else "tool_calls" if "tool_calls" in choice.message else "stop"
    entries = [
        {"token": text, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []}
        for text, logprob in choice.logprobs or ()
    ]
    logprobs = None if choice.logprobs is None else {"content": entries}
    return {"index": index, "message": _wire_message(choice.message), "logprobs": logprobs, "finish_reason": reason}


def completion_body(request: ChatRequest, response: ChatResponse) -> Json:
    """Returns the answer to a request that does not stream."""
    sampled = sum(choice.tokens for choice in response.choices)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_wire_choice(index, choice) for index, choice in enumerate(response.choices)],
        "usage": {
            "prompt_tokens": response.prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": response.prompt_tokens + sampled,
        },
    }


def stream_events(request: ChatRequest, response: ChatResponse) -> Iterator[str]:
    """Yields the same answer as server-sent events: for each choice its message, and then why it ended."""
    whole = completion_body(request, response)
    frame: Json = whole | {"object": "chat.completion.chunk", "choices": [], "usage": None}
    chunks = []
    for choice in whole["choices"]:
        delta = choice["message"]
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        first = {"index": choice["index"], "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
        last = {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": choice["finish_reason"]}
        chunks += [frame | {"choices": [first]}, frame | {"choices": [last]}]
    if request.stream_options.get("include_usage"):
        chunks.append(frame | {"usage": whole["usage"]})
    yield from (f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
