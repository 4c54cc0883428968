"""An OpenAI-compatible judge on loopback, which can be slow, busy or away."""

import asyncio
import json
import threading
from contextlib import suppress

from aiohttp import web


class JudgeServer:
    """`reply(sample)` gives the text of a verdict, or a whole `web.Response`. Entering starts it, and leaving stops it.

    It can be entered again, on the same port.
    """

    def __init__(self, reply, delay_s=0.0):
        self.reply = reply
        self.delay_s = delay_s
        self.port = 0
        self.requests = []  # their headers and bodies
        self.most_at_once = 0
        self._under_way = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        with suppress(RuntimeError):
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _start(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def _answer(self, request):
        body = await request.json()
        self.requests.append((request.headers, body))
        self._under_way += 1
        self.most_at_once = max(self.most_at_once, self._under_way)
        try:
            await asyncio.sleep(self.delay_s)
        finally:
            self._under_way -= 1
        reply = self.reply(json.loads(body["messages"][-1]["content"]))
        if isinstance(reply, web.Response):
            return reply
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": reply}}]})


def by_length(sample):
    """A verdict that the caller can work out too."""
    return json.dumps({"reason": "By its length.", "score": len(sample["conversation"][-1]["content"]) % 11})


def too_many_requests(retry_after=None):
    return web.Response(status=429, text="Slow down.", headers={"Retry-After": retry_after} if retry_after else {})
