"""One attempt at a prompt."""

from dataclasses import dataclass, field

from postrain.samples import Completion
from postrain.tasks.chat.tokenizer import Messages
from postrain.tasks.data.rows import Prompt
from postrain.tasks.sequences import TokenSequence


@dataclass(frozen=True)
class Episode:
    """What the model did with one prompt: as tokens for the trainer, and as messages for the reward functions.

    The tokens are `prompt.ids` and `completion`. An agent that rewrites or branches its history has `more_sequences`.
    """

    prompt: Prompt
    completion: Completion
    messages: Messages  # the model's turns, and the replies between them
    reward: float | None = None  # None until it is scored, and after a failure
    parts: dict[str, float] = field(default_factory=dict)  # each function's reward, before its weight
    failure: str | None = None
    starts_in_reasoning: bool = False  # the chat template opened a reasoning block for the last turn
    more_sequences: tuple[TokenSequence, ...] = ()
    agent_prompt: Messages | None = None  # the messages of an agent's first call
    counts: dict[str, int] = field(default_factory=dict)  # by metric, such as `tools/errors`

    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.messages)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [TokenSequence(self.prompt.ids, self.completion), *self.more_sequences]

    @property
    def completion_ids(self) -> list[int]:
        """The tokens after the prompt, of all sequences in a row."""
        return [token for sequence in self.sequences for token in sequence.completion.ids]
