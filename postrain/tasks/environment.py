"""Multi-turn episodes: the model's tokens and an environment's replies, appended and never tokenized again."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import numpy as np

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion, Request, derive_seed
from postrain.tasks import user_code
from postrain.tasks.columns import checked_messages
from postrain.tasks.episode import Episode
from postrain.tasks.reward_worker import is_number
from postrain.tasks.rows import Prompt
from postrain.tasks.text import Messages, Tokenizer


class Environment(Protocol):
    """Each episode has an instance of its own. Either method may be async."""

    def reset(self, prompt: str | Messages, row: dict[str, Any]) -> str | Messages:
        """The prompt that the model sees."""

    def step(self, text: str) -> tuple[str | Messages | None, float]:
        """The reply to the model's turn, or None to end the episode; and a reward."""


_LOOP_LOCK = threading.Lock()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, so that a connection that one opens serves the next."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(value: Any) -> Any:
    if not inspect.iscoroutine(value):
        return value
    with _LOOP_LOCK:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(value, loop).result()


class Conversation:
    """`reset` and `step` call the user's code, and may run in any thread. The other methods take what they return."""

    def __init__(
        self, make: Callable[[], Environment], config: Config, tokenizer: Tokenizer, prompt: Prompt, seed: int
    ) -> None:
        self._make, self._config, self._tokenizer, self._prompt, self._seed = make, config, tokenizer, prompt, seed
        self._completion, self._messages = Completion([], [], "stop", -1, mask=[]), Messages()
        self._reward, self._turns, self._failure = 0.0, 0, ""
        self._starts_in_reasoning = False

    def reset(self) -> Any:
        self._environment, prompt = self._make(), self._prompt
        return _awaited(
            self._environment.reset(
                *copy.deepcopy((prompt.content, prompt.row(self._config.reward.answer_column is not None)))
            )
        )

    def begin(self, content: Any) -> bool:
        where, limit = f"env.cls for {self._prompt.where}", self._config.rollout.max_prompt_tokens
        if not isinstance(content, str) or not content:
            content = checked_messages(content, where, "the result of reset")
        self._prompt = replace(self._prompt, content=content, ids=self._tokenizer.encode(content, where))
        if len(self._prompt.ids) > limit:
            raise PostrainError(
                f"{where}: reset made {len(self._prompt.ids)} tokens, more than rollout.max_prompt_tokens={limit}."
            )
        return True

    @property
    def room(self) -> int:
        return self._config.rollout.max_tokens - len(self._completion.ids)

    def request(self) -> Request:
        return Request(self._prompt.ids + self._completion.ids, derive_seed(self._seed, self._turns))

    def add_turn(self, turn: Completion) -> bool:
        """Whether the turn is whole, so that the environment gets it."""
        before, routes = self._completion, turn.routes
        self._starts_in_reasoning = self._tokenizer.opens_reasoning(self._prompt.ids + before.ids)
        if routes is not None and before.routes is not None:  # earlier tokens keep the experts that sampled them
            routes = np.concatenate([before.routes, routes[len(before.routes) :]])
        mask = [*(before.mask or ()), *[True] * len(turn.ids)]
        self._completion = replace(
            turn, ids=before.ids + turn.ids, logprobs=before.logprobs + turn.logprobs, routes=routes, mask=mask
        )
        self._messages.append({"role": "assistant", "content": self._tokenizer.decode(turn)})
        self._turns += 1
        return turn.finish_reason == "stop"

    def step(self) -> Any:
        return _awaited(self._environment.step(self._messages[-1]["content"]))

    def add_reply(self, result: Any) -> bool:
        """Whether the model has another turn."""
        where, before = f"env.cls for {self._prompt.where}", self._completion
        if not isinstance(result, tuple | list) or len(result) != 2 or not is_number(result[1]):
            raise PostrainError(f"{where}: step must return a reply or None, and a finite reward, not {result!r:.80}.")
        reply, reward = result
        self._reward += float(reward)
        if reply is None:
            return False
        messages = (
            [{"role": "tool", "content": reply}]
            if isinstance(reply, str)
            else checked_messages(reply, where, "the reply")
        )
        plain = isinstance(reply, str) and isinstance(self._prompt.content, str)
        ids = self._tokenizer.encode_reply(reply if plain else messages, before.ids[-1])
        if len(ids) >= self.room or self._turns >= self._config.env.max_turns:
            self._completion = replace(before, finish_reason="length")
            return False
        self._completion = replace(before, ids=before.ids + ids, mask=[*(before.mask or ()), *[False] * len(ids)])
        self._messages += messages
        return True

    def fail(self, error: BaseException) -> None:
        described = f"env.cls for {self._prompt.where}: {user_code.describe(error, self._config.env.cls or '')}."
        self._failure = str(error) if isinstance(error, PostrainError) else described

    def episode(self) -> Episode:
        parts = {"environment": self._reward}
        failure = self._failure or None
        return Episode(
            self._prompt, self._completion, self._messages, self._reward, parts, failure, self._starts_in_reasoning
        )
