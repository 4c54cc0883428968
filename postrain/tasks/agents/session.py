"""Answers one episode's calls with the policy, within the run's limits, and records them."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion, derive_seed
from postrain.tasks.agents.protocol import ApiError, ChatRequest, ChatResponse, Choice
from postrain.tasks.agents.transcript import Context, Transcript
from postrain.tasks.chat.parsers import TurnParser
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.sequences import NO_TURNS, TokenSequence, with_turn
from postrain.tasks.tools.tool import CALLS, MALFORMED

_TOKENS_BEFORE_A_LOOK = 64  # for a stop text, which the sampler cannot see as it has no tokenizer

Sample = Callable[[list[int], int, int], Awaitable[Completion]]  # the context, the most tokens, and a seed


class AgentSession:
    """The endpoint's handler for one episode. `notify` is told of each parameter that is not followed."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: TurnParser,
        config: Config,
        prompt: Prompt,
        seed: int,
        sample: Sample,
        notify: Callable[[str, Any], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._parser = parser
        self._config = config
        self._prompt = prompt
        self._seed = seed
        self._sample = sample
        self._notify = notify
        self._transcript = Transcript(tokenizer, config.rollout.max_length)
        self._turns = 0  # that were begun
        self._calls_under_way = 0
        self._idle_since = time.monotonic()
        self._counts = {CALLS: 0, MALFORMED: 0}
        self._last_was_truncated = False
        self.limit_reached: str | None = None  # why a call found no room, after the model had had a turn

    @property
    def idle_s(self) -> float:
        """The seconds since the agent last waited for the model."""
        return 0.0 if self._calls_under_way else time.monotonic() - self._idle_since

    async def complete(self, request: ChatRequest) -> ChatResponse:
        """Samples the answers to a request. If this is cancelled, nothing of them is recorded."""
        context = self._context_of(request)
        room = self._room(request, context)
        numbers = range(self._turns, self._turns + request.n)
        self._turns += request.n
        self._calls_under_way += 1
        try:
            turns = await asyncio.gather(*(self._turn(context.ids, room, request.stop_texts, each) for each in numbers))
        finally:
            self._calls_under_way -= 1
            self._idle_since = time.monotonic()
        choices = [self._choice(request, context, turn, number) for turn, number in zip(turns, numbers, strict=True)]
        return ChatResponse(choices, len(context.ids))

    def _context_of(self, request: ChatRequest) -> Context:
        arguments = {name: value for name, value in self._prompt.template_args.items() if name != "tools"}
        overridden = request.overridden
        if request.reasoning_effort:
            is_read = "reasoning_effort" in self._tokenizer.template.variables
            (arguments if is_read else overridden)["reasoning_effort"] = request.reasoning_effort
        arguments |= request.chat_template_kwargs
        for name, value in overridden.items():
            self._notify(name, value)
        try:
            if request.tools:
                self._parser.require_tools(request.tools, request.messages, "The request")
            if request.tools and "tools" in self._tokenizer.template.variables:
                arguments["tools"] = request.tools
            return self._transcript.context_of(request.messages, arguments)
        except PostrainError as error:
            raise ApiError(str(error), "invalid_value", "messages") from None

    def _room(self, request: ChatRequest, context: Context) -> int:
        """Returns how many tokens an answer may have, and raises if the episode has no room for one."""
        rollout = self._config.rollout
        max_turns = self._config.env.max_turns
        if self._turns + request.n > max_turns:
            raise self._no_room(f"An episode has at most env.max_turns={max_turns} answers.", "max_turns_exceeded")
        if len(context.ids) >= rollout.max_length:
            raise self._no_room(
                f"This model's maximum context length is {rollout.max_length} tokens, which is "
                f"rollout.max_prompt_tokens + rollout.max_tokens. The messages have {len(context.ids)} or more.",
                "context_length_exceeded",
            )
        asked = request.max_completion_tokens or request.max_tokens or rollout.max_tokens
        return min(asked, rollout.max_tokens, rollout.max_length - len(context.ids))

    def _no_room(self, message: str, code: str) -> ApiError:
        self.limit_reached = message if self._transcript.sequences else None
        return ApiError(message, code, "messages")

    async def _turn(self, context: list[int], room: int, stops: list[str], number: int) -> Completion:
        """Samples one answer: with stop texts in growing stretches, and up to the token that completes one."""
        if not stops:
            return await self._sample(context, room, derive_seed(self._seed, number))
        turn = NO_TURNS
        while True:
            stretch = min(max(_TOKENS_BEFORE_A_LOOK, len(turn.ids)), room - len(turn.ids))
            seed = derive_seed(self._seed, number, len(turn.ids))
            turn = with_turn(turn, await self._sample(context + turn.ids, stretch, seed))
            if self._before_stop(turn, stops) is not None:
                return self._cut_at_stop(turn, stops, len(context))
            if turn.finish_reason == "stop" or len(turn.ids) >= room:
                return turn

    def _before_stop(self, turn: Completion, stops: list[str]) -> str | None:
        """Returns the turn's text before its first stop text, or None if it has none."""
        text = self._tokenizer.decode(turn)
        places = [place for stop in stops if (place := text.find(stop)) >= 0]
        return text[: min(places)] if places else None

    def _cut_at_stop(self, turn: Completion, stops: list[str], context_tokens: int) -> Completion:
        def first(count: int) -> Completion:
            routes = None if turn.routes is None else turn.routes[: context_tokens + count - 1]
            versions = turn.versions and turn.versions[:count]
            return Completion(
                turn.ids[:count], turn.logprobs[:count], "length", turn.policy_version, routes, versions=versions
            )

        counts = range(len(turn.ids))
        return first(bisect_left(counts, True, key=lambda count: self._before_stop(first(count), stops) is not None))

    def _choice(self, request: ChatRequest, context: Context, turn: Completion, number: int) -> Choice:
        """Parses a turn, and records it."""
        stopped_text = self._before_stop(turn, request.stop_texts)
        if stopped_text is None:
            parsed = self._parser.read(
                turn, context.ids, [] if request.tool_choice == "none" else request.tools, number
            )
        else:
            parsed = self._parser.read_text(stopped_text, context.ids)
        message = parsed.message
        if not request.parallel_tool_calls and parsed.calls:
            message = message | {"tool_calls": parsed.calls[:1]}
        self._counts[CALLS] += len(parsed.calls) + parsed.has_unreadable_call
        self._counts[MALFORMED] += parsed.has_unreadable_call
        self._transcript.record(context, turn, message, is_whole=stopped_text is None and message == parsed.message)
        self._last_was_truncated = stopped_text is None and turn.finish_reason == "length"
        self.limit_reached = None  # the agent has made room
        logprobs = list(zip(self._tokenizer.pieces(turn.ids), turn.logprobs, strict=True)) if request.logprobs else None
        return Choice(message, self._last_was_truncated, len(turn.ids), logprobs)

    def episode(self, reward: float | None, failure: str | None) -> Episode:
        """Returns the episode. It counts as truncated if its last answer was, or if a call after that had no room."""
        transcript = self._transcript
        reason = "length" if self._last_was_truncated or self.limit_reached else "stop"
        sequences = [TokenSequence(ids, replace(each, finish_reason=reason)) for ids, each in transcript.sequences]
        first, *more = sequences or [TokenSequence(self._prompt.ids, NO_TURNS)]
        if not sequences:
            failure = failure or f"env.agent for {self._prompt.where} got no answer from its client."
        return Episode(
            replace(self._prompt, ids=first.prompt_ids),
            first.completion,
            transcript.messages,
            reward,
            parts={} if reward is None else {"agent": reward},
            failure=failure,
            more_sequences=tuple(more),
            agent_prompt=transcript.first_prompt,
            counts=self._counts | {"length/sequences": len(sequences)},
        )
