"""The kinds of episode. Each is a coroutine over one token-level call, `await policy.sample(ids, decoding, seed)`.

A coroutine knows nothing of batches or replicas. `episode_pool.py` runs many at once.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from postrain.errors import PostrainError
from postrain.monitor.console import say
from postrain.samples import Completion, Decoding
from postrain.tasks.data.rows import Prompt
from postrain.tasks.environments.conversation import Conversation
from postrain.tasks.episode import Episode
from postrain.tasks.task import Task


class SamplingPolicy(Protocol):
    """The model with its current adapter, as an episode sees it."""

    async def sample(self, ids: list[int], decoding: Decoding, seed: int) -> Completion:
        """Returns the tokens that the model samples after `ids`, with their logprobs."""


EpisodeFunction = Callable[[SamplingPolicy, Prompt, int], Awaitable[Episode]]  # the number is the episode's seed


def episode_function(task: Task, decoding: Decoding, episodes: int) -> EpisodeFunction:
    """Returns the kind of episode that the config asks for, ready for one batch of so many episodes."""
    env = task.config.env
    episode: EpisodeFunction = partial(single_turn, task, decoding)
    if env.cls:
        episode = partial(multi_turn, task, decoding, Failures(episodes))
    elif env.tools:
        episode = partial(with_tools, task, decoding)
    elif env.agent:
        episode = partial(with_agent, task, decoding, Failures(episodes))
    return episode


async def single_turn(task: Task, decoding: Decoding, policy: SamplingPolicy, prompt: Prompt, seed: int) -> Episode:
    """The model answers the prompt once."""
    completion = await policy.sample(prompt.ids, decoding, seed)
    return task.single_turn(prompt, completion)


async def multi_turn(
    task: Task, decoding: Decoding, failures: "Failures", policy: SamplingPolicy, prompt: Prompt, seed: int
) -> Episode:
    """The model and `env.cls` take turns, until the environment ends the episode or its tokens run out."""
    conversation = task.conversation(prompt, seed)
    has_turn = await conversation.reset()
    while has_turn:
        within_room = replace(decoding, max_tokens=conversation.room)
        turn = await policy.sample(conversation.context, within_room, conversation.turn_seed)
        if not conversation.add_turn(turn):
            break
        if notice := conversation.notice_of_marks():
            say(notice)
        has_turn = await conversation.step()
    if conversation.failure:
        failures.record(conversation)
    return conversation.episode()


async def with_tools(task: Task, decoding: Decoding, policy: SamplingPolicy, prompt: Prompt, seed: int) -> Episode:
    """The model calls the functions of `env.tools`, until it answers without a call or its tokens run out."""
    use = task.tool_use(prompt, seed)
    has_turn = True
    while has_turn:
        turn = await policy.sample(use.context, replace(decoding, max_tokens=use.room), use.turn_seed)
        has_turn = await use.answer(turn)
    return use.episode()


async def with_agent(
    task: Task, decoding: Decoding, failures: "Failures", policy: SamplingPolicy, prompt: Prompt, seed: int
) -> Episode:
    """`env.agent` calls the model through the endpoint, as often and with whichever messages it likes."""

    async def sample(ids: list[int], max_tokens: int, turn_seed: int) -> Completion:
        return await policy.sample(ids, replace(decoding, max_tokens=max_tokens), turn_seed)

    episode = await task.agent.play(prompt, seed, sample, warn=say)
    if episode.failure:
        failures.report(episode.failure)
    return episode


class Failures:
    """Reports a batch's first failed episode at once, and ends a run whose `step` has only ever failed."""

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self._count = 0
        self._in_step = 0

    def report(self, failure: str | None) -> None:
        self._count += 1
        if self._count == 1:
            say(f"An episode has failed, and is left out. {failure}")

    def record(self, conversation: Conversation) -> None:
        self.report(conversation.failure)
        self._in_step += conversation.has_turns
        # The shortest turns end first, and may be the only ones that `step` fails on. So a few prove nothing.
        if conversation.is_hopeless(self._in_step / self._episodes):
            raise PostrainError(
                f"env.cls has failed in {self._in_step} of {self._episodes} episodes, and its step has not "
                f"worked once. {conversation.failure}"
            )
