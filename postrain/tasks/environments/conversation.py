"""Multi-turn episodes: the model's tokens and an environment's replies, appended and never tokenized again."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks import user_code
from postrain.tasks.chat.messages import Messages, checked_messages
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.function import is_number
from postrain.tasks.sequences import with_reply, with_turn
from postrain.tasks.turns import TurnTaking
from postrain.tasks.user_calls import awaited, ended, in_a_thread


class Environment(Protocol):
    """Each episode has an instance of its own. Either method may be async."""

    def reset(self, prompt: str | Messages, row: dict[str, Any]) -> str | Messages:
        """The prompt that the model sees."""

    def step(self, text: str) -> tuple[str | Messages | None, float]:
        """The reply to the model's turn, or None to end the episode; and a reward.

        With a parameter `marked_text`, it also gets the turn with its special tokens, such as `<|tool_call|>`.
        """


class EnvironmentClass:
    """The user's class, and what a run has seen of it so far."""

    def __init__(self, name: str) -> None:
        self.make = user_code.load(name, "env.cls")
        if not all(callable(getattr(self.make, method, None)) for method in ("reset", "step")):
            raise PostrainError(f"env.cls={name} must be a class with the methods reset and step.")
        self.takes_marks = "marked_text" in inspect.signature(getattr(self.make, "step")).parameters  # noqa: B009
        self.has_worked = False  # whether any result of `step` has been accepted
        self.has_missed_marks = False


class Conversation(TurnTaking):
    """The tokens, messages and reward of one multi-turn episode. `orchestrator.episodes.multi_turn` plays it.

    `reset` and `step` call the user's environment in a thread, and return whether the model has a turn. If the
    environment raises, hangs or returns nonsense, they set `failure` and return False.
    """

    def __init__(self, kind: EnvironmentClass, config: Config, tokenizer: Tokenizer, prompt: Prompt, seed: int) -> None:
        super().__init__(config, tokenizer, prompt, seed)
        self.kind = kind
        self._where = f"env.cls for {prompt.where}"
        self._turn = self._completion  # the model's latest
        self._reward = 0.0
        self._starts_in_reasoning = False
        self.failure: str | None = None

    async def reset(self) -> bool:
        return await self._ask(self._call_reset, self._begin)

    async def step(self) -> bool:
        return await self._ask(self._call_step, self._add_reply)

    async def _ask(self, method: Callable[[], Any], take_result: Callable[[Any], bool]) -> bool:
        call = in_a_thread(method)
        await ended(call, self._config.env.timeout_s)
        fault = call.exception() if call.done() else self._too_slow()
        if fault is not None:
            self._fail(fault)
            return False
        try:
            return take_result(call.result())
        except Exception as error:
            self._fail(error)
            return False

    def _call_reset(self) -> Any:
        self._environment = self.kind.make()
        row = self._prompt.row(self._config.reward.answer_column is not None)
        result = self._environment.reset(*copy.deepcopy((self._prompt.content, row)))
        return awaited(result, self._config.env.timeout_s, self._too_slow())

    def _begin(self, content: Any) -> bool:
        limit = self._config.rollout.max_prompt_tokens
        if not isinstance(content, str) or not content:
            content = checked_messages(content, self._where, "the result of reset")
        ids = self._tokenizer.encode(content, self._where, self._prompt.template_args, limit)
        self._prompt = replace(self._prompt, content=content, ids=ids)
        if len(ids) > limit:
            raise PostrainError(f"{self._where}: reset made more tokens than rollout.max_prompt_tokens={limit}.")
        return True

    def add_turn(self, turn: Completion) -> bool:
        """Appends the model's turn. Returns whether it is whole, so that the environment gets it."""
        self._starts_in_reasoning = self._tokenizer.opens_reasoning(self.context)
        self._completion = with_turn(self._completion, turn)
        self._turn = turn
        self._messages.append({"role": "assistant", "content": self._tokenizer.decode(turn)})
        self._turns += 1
        return turn.finish_reason == "stop"

    def notice_of_marks(self) -> str | None:
        """Returns advice, once in a run, when `step` is about to miss a special token of the model's turn."""
        if self.kind.takes_marks or self.kind.has_missed_marks:
            return None
        if not (marks := self._tokenizer.hidden_marks(self._turn)):
            return None
        self.kind.has_missed_marks = True
        return (
            f"The model wrote the special token {marks[0]}, which env.cls does not see in its text. "
            "To see it, define step(self, text, marked_text)."
        )

    def _call_step(self) -> Any:
        marked = {"marked_text": self._tokenizer.decode(self._turn, marks=True)} if self.kind.takes_marks else {}
        result = self._environment.step(self._messages[-1]["content"], **marked)
        return awaited(result, self._config.env.timeout_s, self._too_slow())

    def _add_reply(self, result: Any) -> bool:
        """Takes the result of the environment's `step`. Returns whether the model has another turn."""
        if not isinstance(result, tuple | list) or len(result) != 2 or not is_number(result[1]):
            raise PostrainError(
                f"{self._where}: step must return a reply or None, and a finite reward, not {result!r:.80}."
            )
        reply, reward = result
        self._reward += float(reward)
        goes_on = reply is not None and self._append(reply)
        self.kind.has_worked = True
        return goes_on

    def _append(self, reply: Any) -> bool:
        is_text = isinstance(reply, str)
        messages = (
            [{"role": "tool", "content": reply}] if is_text else checked_messages(reply, self._where, "the reply")
        )
        before = self._completion
        stop = before.ids[-1]
        if is_text and isinstance(self._prompt.content, str):
            ids = [stop, *self._tokenizer.encode_text_reply(reply, self.room)]
        else:
            ids = self._tokenizer.encode_between_turns(
                self._history(), self._turn, messages, self._where, self._prompt.template_args, self.room + 1
            )
        if len(ids) > self.room or self._turns >= self._config.env.max_turns:
            self._completion = replace(before, finish_reason="length")
            return False
        self._completion = with_reply(before, ids)
        self._messages += messages
        return True

    def _history(self) -> Messages:
        """The conversation before the model's latest turn."""
        content = self._prompt.content
        return ([{"role": "user", "content": content}] if isinstance(content, str) else content) + self._messages[:-1]

    def _too_slow(self) -> PostrainError:
        method = "step" if self._turns else "reset"
        return PostrainError(f"{self._where}: {method} took more than env.timeout_s={self._config.env.timeout_s:g}.")

    @property
    def has_turns(self) -> bool:
        return self._turns > 0

    def is_hopeless(self, failed_share: float) -> bool:
        """Whether `step` has never worked in this run, though it was tried on more of a batch than may fail."""
        return not self.kind.has_worked and failed_share > max(0.5, self._config.reward.max_failures)

    def _fail(self, error: BaseException) -> None:
        described = f"{self._where}: {user_code.describe(error, self._config.env.cls or '')}."
        self.failure = str(error) if isinstance(error, PostrainError) else described

    def episode(self) -> Episode:
        return Episode(
            self._prompt,
            self._completion,
            self._messages,
            self._reward,
            parts={"environment": self._reward},
            failure=self.failure,
            starts_in_reasoning=self._starts_in_reasoning,
        )
