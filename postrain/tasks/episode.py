"""One attempt at a prompt."""

from dataclasses import dataclass, field

from postrain.samples import Completion
from postrain.tasks.chat.tokenizer import Messages
from postrain.tasks.data.rows import Prompt


@dataclass(frozen=True)
class Episode:
    """What the model did with one prompt: as tokens for the trainer, and as messages for the reward functions."""

    prompt: Prompt
    completion: Completion
    messages: Messages  # the model's turns, and an environment's replies between them
    reward: float | None = None  # None until it is scored, and after a failure
    parts: dict[str, float] = field(default_factory=dict)  # each function's reward, before its weight
    failure: str | None = None
    starts_in_reasoning: bool = False  # the chat template opened a reasoning block for the last turn

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)
