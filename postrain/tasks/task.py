"""A run's prompts, tokenizer, reward and environment together."""

from collections.abc import Sequence
from pathlib import Path

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks import user_code
from postrain.tasks.environment import Conversation
from postrain.tasks.episode import Episode
from postrain.tasks.prompts import Prompts
from postrain.tasks.rewards import Reward
from postrain.tasks.rows import Prompt
from postrain.tasks.text import Tokenizer


class Task:
    def __init__(self, config: Config, model_folder: Path) -> None:
        self._config, self.reward = config, Reward(config)
        self.tokenizer = Tokenizer(model_folder, config.data.template_args)
        self.prompts = Prompts(config, self.tokenizer)
        if config.env.cls:
            self._environment = user_code.load(config.env.cls, "env.cls")
            if not all(hasattr(self._environment, method) for method in ("reset", "step")):
                raise PostrainError(f"env.cls={config.env.cls} must be a class with the methods reset and step.")

    def conversation(self, prompt: Prompt, seed: int) -> Conversation:
        return Conversation(self._environment, self._config, self.tokenizer, prompt, seed)

    def check(self, position: int, count: int) -> tuple[int, int]:
        """Reads the next `count` training prompts, or an epoch if that is less, so that a bad row stops the run now.

        Returns how many rows that took, and how many of them were too long.
        """
        for prompt in self.prompts.held_out:
            self.reward.check(prompt)
        start, too_long = position, 0
        for _ in range(count):
            drawn = self.prompts.draw(position, 1)
            self.reward.check(drawn.prompts[0])
            position, too_long = drawn.position, too_long + drawn.too_long
            if position - start >= self.prompts.epoch + -start % self.prompts.epoch:
                break
        if self._config.env.cls:
            trial = self.conversation(drawn.prompts[0], seed=0)
            try:
                trial.begin(trial.reset())
            except Exception as error:
                trial.fail(error)
                raise PostrainError(trial.episode().failure) from None
        return position - start, too_long

    def single_turns(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> list[Episode]:
        return [
            Episode(
                prompt,
                completion,
                [{"role": "assistant", "content": self.tokenizer.decode(completion)}],
                starts_in_reasoning=self.tokenizer.opens_reasoning(prompt.ids),
            )
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
