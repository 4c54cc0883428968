"""The HTTP server that agents call. It checks a request's key and size, and hands it to the key's episode."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.tasks.agents.protocol import (
    ApiError,
    ChatRequest,
    ChatResponse,
    Json,
    completion_body,
    read_request,
    stream_events,
)

_BYTES_PER_TOKEN = 64  # far more than a token's text takes in JSON
_SPARE_BYTES = 1 << 20  # for what a template leaves out, such as earlier reasoning
_KEEP_ALIVE_S = 3600  # a connection that the server closes just as a client reuses it would fail that call
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

Handler = Callable[[ChatRequest], Awaitable[ChatResponse]]


@dataclass(frozen=True)
class _Client:
    """An episode that is under way: its handler, the event loop on which that runs, and its unanswered calls."""

    handler: Handler
    loop: asyncio.AbstractEventLoop
    calls: set[asyncio.Task[ChatResponse]] = field(default_factory=set)


def _wrong_key() -> ApiError:
    return ApiError("This API key belongs to no episode that is under way.", "invalid_api_key", status=401)


def _json(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


class Endpoint:
    """Serves `/v1/chat/completions` and `/v1/models` from a thread of its own, until `close`.

    with endpoint.episode(handler) as key:
        client = openai.AsyncOpenAI(base_url=endpoint.url, api_key=key)
    """

    def __init__(self, config: Config) -> None:
        self._model = config.model.path
        self._most_bytes = _SPARE_BYTES + _BYTES_PER_TOKEN * config.rollout.max_length
        self._clients: dict[str, _Client] = {}
        host = config.env.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, config.env.port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise PostrainError(f"Cannot listen on env.host={host} env.port={config.env.port}: {error}") from None
        reachable = _WILDCARDS.get(host, host)
        self.url = f"http://{f'[{reachable}]' if ':' in host else reachable}:{listener.getsockname()[1]}/v1"
        settings = uvicorn.Config(
            self._app(),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            backlog=socket.SOMAXCONN,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._server.force_exit = True  # without waiting for the connections of agents that hang
        self._thread.join()

    @contextmanager
    def episode(self, handler: Handler) -> Iterator[str]:
        """Yields a new key, whose requests `handler` answers on the caller's event loop until the block ends."""
        key = f"sk-{secrets.token_hex(24)}"  # in the form that `redacted` hides
        client = self._clients[key] = _Client(handler, asyncio.get_running_loop())
        try:
            yield key
        finally:
            del self._clients[key]
            for call in client.calls:
                call.cancel()

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.post("/v1/chat/completions")(self._chat)
        app.get("/v1/models")(self._models)

        @app.exception_handler(ApiError)
        async def refuse(_: Request, error: ApiError) -> Response:
            return _json(error.body, error.status)

        @app.exception_handler(HTTPException)
        async def refuse_route(_: Request, error: HTTPException) -> Response:
            message = "postrain serves POST /v1/chat/completions and GET /v1/models, and no other API."
            return _json(ApiError(message, "unknown_url").body, error.status_code)

        @app.exception_handler(ClientDisconnect)
        async def drop(_: Request, __: ClientDisconnect) -> Response:
            return Response(status_code=400)

        return app

    def _key_of(self, request: Request) -> str:
        key = request.headers.get("authorization", "").rpartition(" ")[2]
        if key not in self._clients:
            raise _wrong_key()
        return key

    async def _models(self, request: Request) -> Response:
        self._key_of(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "postrain"}
        return _json({"object": "list", "data": [model]})

    async def _chat(self, request: Request) -> Response:
        key = self._key_of(request)
        chat = read_request(await self._body(request))
        answer = asyncio.ensure_future(self._ask_episode(key, chat))
        disconnect = asyncio.ensure_future(request.receive())
        await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
        disconnect.cancel()
        if answer.cancel():  # the agent has stopped waiting, so this turn is no part of its episode
            raise ClientDisconnect
        if answer.cancelled():
            raise _wrong_key()
        if chat.stream:
            return StreamingResponse(stream_events(chat, answer.result()), media_type="text/event-stream")
        return _json(completion_body(chat, answer.result()))

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._most_bytes:
                message = f"The request has more than {self._most_bytes} bytes, which no context of this run holds."
                raise ApiError(message, "request_too_large", status=413)
        return bytes(body)

    async def _ask_episode(self, key: str, chat: ChatRequest) -> ChatResponse:
        if (client := self._clients.get(key)) is None:
            raise _wrong_key()

        async def on_its_loop() -> ChatResponse:
            if key not in self._clients:
                raise _wrong_key()
            call = asyncio.ensure_future(client.handler(chat))
            client.calls.add(call)
            call.add_done_callback(client.calls.discard)
            return await call

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_its_loop(), client.loop))
