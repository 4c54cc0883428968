"""A run's prompts, tokenizer and reward, with its environment, tools or agent."""

import asyncio
from functools import partial
from pathlib import Path

from postrain.config import Config, changed
from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks.chat.parsers import TurnParser
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.prompts import Prompts
from postrain.tasks.data.rows import Prompt
from postrain.tasks.environments.conversation import Conversation, EnvironmentClass
from postrain.tasks.episode import Episode
from postrain.tasks.scoring.reward import Reward
from postrain.tasks.tools.tool_use import ToolUse
from postrain.tasks.tools.toolbox import Toolbox
from postrain.tasks.user_calls import in_a_thread


class Task:
    """What the model is asked and how it is judged. It needs the model's tokenizer, but no weights and no engines."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self.config = config
        unscored = {"reward.fn": None, "reward.weights": None, "reward.pattern": None}
        self.reward = Reward(config if config.generates else changed(config, unscored))
        self.tokenizer = Tokenizer(model_folder, config.data.template_args)
        make_parser = partial(TurnParser, model_folder, self.tokenizer, config.env)
        if config.env.tools:
            self._toolbox = Toolbox(config.env)
            self._parser = make_parser()
            self.tokenizer.offer_tools(self._toolbox.schemas)
        self.prompts = Prompts(config, self.tokenizer)
        self._notices: dict[str, str] = {}  # each with the first row that it is about
        if config.env.cls:
            self._environment = EnvironmentClass(config.env.cls)
        if config.env.agent:
            from postrain.tasks.agents.agent import Agent  # late, as the web libraries take a second to import

            self.agent = Agent(config, self.tokenizer, make_parser)

    def close(self) -> None:
        """Ends the workers of rewards and tools, and an agent's endpoint."""
        self.reward.close()
        if self.config.env.tools:
            self._toolbox.close()
        if self.config.env.agent:
            self.agent.close()

    @property
    def notices(self) -> list[str]:
        """Says what `check` has found that the model does not see, although that is no error."""
        return [f"{where}: {notice}" for notice, where in self._notices.items()]

    def conversation(self, prompt: Prompt, seed: int) -> Conversation:
        """Returns a new episode with an instance of `env.cls` of its own."""
        return Conversation(self._environment, self.config, self.tokenizer, prompt, seed)

    def tool_use(self, prompt: Prompt, seed: int) -> ToolUse:
        """Returns a new episode with the functions of `env.tools`."""
        return ToolUse(self._toolbox, self._parser, self.tokenizer, self.config, prompt, seed)

    def check(self, position: int, count: int) -> tuple[int, int]:
        """Reads the next `count` training prompts, or an epoch if that is less, so that a bad row stops the run now.

        Returns how many rows that took, and how many of them were too long.
        """
        for prompt in self.prompts.held_out:
            self._check_prompt(prompt)
        start = position
        too_long = 0
        for _ in range(count):
            drawn = self.prompts.draw(position, 1)
            self._check_prompt(drawn.prompts[0])
            position = drawn.position
            too_long += drawn.too_long
            if position - start >= self.prompts.epoch + -start % self.prompts.epoch:
                break
        if self.config.env.cls:
            self._check_reset(drawn.prompts[0])
        self.reward.check_judge()
        return position - start, too_long

    def _check_prompt(self, prompt: Prompt) -> None:
        self.reward.check(prompt)
        if self.config.env.tools and self.config.generates:
            self._parser.require_tools(self._toolbox.schemas, prompt.content, f"{prompt.where}: env.tools")
        for notice in prompt.notices:
            self._notices.setdefault(notice, prompt.where)

    def _check_reset(self, prompt: Prompt) -> None:
        trial = self.conversation(prompt, seed=0)
        if not in_a_thread(lambda: asyncio.run(trial.reset())).result():
            raise PostrainError(trial.failure)
        content = trial.episode().prompt.content
        texts = [content] if isinstance(content, str) else [message["content"] for message in content]
        if (system := self.config.data.system_prompt) and not any(system in text for text in texts):
            self._notices["env.cls's reset returns a prompt without data.system_prompt."] = prompt.where
        if isinstance(content, str) and prompt.template_args:
            unseen = f"The model does not see the row's {min(prompt.template_args)}, as env.cls's reset returns text."
            self._notices[unseen] = prompt.where

    def single_turn(self, prompt: Prompt, completion: Completion) -> Episode:
        """Returns the episode in which the model answers a prompt once."""
        return Episode(
            prompt,
            completion,
            [{"role": "assistant", "content": self.tokenizer.decode(completion)}],
            starts_in_reasoning=self.tokenizer.opens_reasoning(prompt.ids),
        )
