"""Runs the user's agent, so that whatever it does costs its own episode and no other."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import openai

from postrain.config import Config, listed
from postrain.errors import PostrainError
from postrain.tasks import user_code
from postrain.tasks.agents.endpoint import Endpoint
from postrain.tasks.agents.session import AgentSession, Sample
from postrain.tasks.chat.parsers import TurnParser
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.function import is_number
from postrain.tasks.user_calls import ended, in_a_thread

_OTHER_LOOP = " Each episode has an event loop of its own, so make asyncio's objects inside the agent's function."


class _Run:
    """One call of the agent, in a thread and an event loop of its own. So it may block, as on a child process."""

    def __init__(self, function: Callable[..., Any], url: str, key: str, row: dict[str, Any]) -> None:
        self._task = Future[asyncio.Task[Any]]()
        self.result = in_a_thread(lambda: self._call(function, url, key, row))

    def _call(self, function: Callable[..., Any], url: str, key: str, row: dict[str, Any]) -> Any:
        # The endpoint has no TLS, whose set-up takes 20 ms for each client, and no proxy lies between.
        http = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
        client = openai.AsyncOpenAI(base_url=url, api_key=key, timeout=None, http_client=http)
        result = function(client, row)
        return asyncio.run(self._finish(result, client)) if inspect.isawaitable(result) else result

    async def _finish(self, agent: Awaitable[Any], client: openai.AsyncOpenAI) -> Any:
        async with client:
            self._task.set_result(task := asyncio.ensure_future(agent))
            return await task

    def cancel(self) -> None:
        """Cancels an async agent, so that its `finally` blocks run. Python cannot end one that blocks."""

        def cancel_task(started: Future[asyncio.Task[Any]]) -> None:
            with suppress(RuntimeError):  # it has ended, and its loop with it
                started.result().get_loop().call_soon_threadsafe(started.result().cancel)

        self._task.add_done_callback(cancel_task)


class Agent:
    """The function of `env.agent`, and the endpoint that it calls. `close` ends the endpoint."""

    def __init__(self, config: Config, tokenizer: Tokenizer, make_parser: Callable[[], TurnParser]) -> None:
        self._config = config
        self._name = config.env.agent or ""
        self._tokenizer = tokenizer
        self._function = user_code.load(self._name, "env.agent")
        try:
            inspect.signature(self._function).bind("client", "row")
        except TypeError:
            raise PostrainError(f"env.agent={self._name} must take two arguments, as in agent(client, row).") from None
        if not tokenizer.has_template:
            raise PostrainError("env.agent needs a model with a chat template.")
        self._parser = make_parser()
        self._noticed: set[str] = set()
        self._endpoint = Endpoint(config)

    def close(self) -> None:
        self._endpoint.close()

    async def play(self, prompt: Prompt, seed: int, sample: Sample, warn: Callable[[str], None]) -> Episode:
        """Has the agent play one episode, whose calls `sample` answers."""

        def notify(name: str, value: Any) -> None:
            if name not in self._noticed and value != getattr(self._config.rollout, name, None):
                self._noticed.add(name)
                warn(f"The agent sets {name}={value!r:.40}. postrain overrides that, and samples as rollout.* says.")

        session = AgentSession(self._tokenizer, self._parser, self._config, prompt, seed, sample, notify)
        timeout_s = self._config.env.timeout_s
        row = copy.deepcopy(prompt.whole_row(self._config.reward.answer_column is not None))
        with self._endpoint.episode(session.complete) as key:
            run = _Run(self._function, self._endpoint.url, key, row)
            try:
                while not run.result.done() and session.idle_s < timeout_s:
                    await ended(run.result, timeout_s - session.idle_s)
                reward, fault = self._outcome(run.result, session)
            finally:
                run.cancel()
        return session.episode(reward, fault and f"env.agent for {prompt.where} {fault}")

    def _outcome(self, result: Future[Any], session: AgentSession) -> tuple[float | None, str | None]:
        """Returns the agent's reward, or else why its episode has failed."""
        has_other_rewards = bool(listed(self._config.reward.fn))
        if not result.done():
            return None, f"did not end or call the model within env.timeout_s={self._config.env.timeout_s:g}."
        if (error := result.exception()) is not None:
            # To leave such episodes out would spare the model the cost of going on for too long.
            if session.limit_reached and has_other_rewards:
                return None, None
            advice = " To train on such episodes, catch that and return a reward." if session.limit_reached else ""
            advice += _OTHER_LOOP if "different event loop" in str(error) else ""
            return None, f"raised {user_code.describe(error, self._name)}.{advice}"
        if (reward := result.result()) is None:
            return None, None if has_other_rewards else "returned no reward, and there is no reward.fn."
        if not is_number(reward):
            return None, f"must return a finite number or None, not a {type(reward).__name__} such as {reward!r:.40}."
        return float(reward), None
