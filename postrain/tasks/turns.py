"""What an episode with an environment and one with tools have in common: one sequence that grows turn by turn."""

from postrain.config import Config
from postrain.samples import derive_seed
from postrain.tasks.chat.messages import Messages
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data.rows import Prompt
from postrain.tasks.sequences import NO_TURNS


class TurnTaking:
    """The tokens and messages so far, and what the model's next turn is sampled with. A subclass adds the replies."""

    def __init__(self, config: Config, tokenizer: Tokenizer, prompt: Prompt, seed: int) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._seed = seed
        self._completion = NO_TURNS
        self._messages = Messages()
        self._turns = 0

    @property
    def room(self) -> int:
        """How many more tokens the episode may have."""
        return self._config.rollout.max_tokens - len(self._completion.ids)

    @property
    def context(self) -> list[int]:
        """The tokens that the model's next turn follows."""
        return self._prompt.ids + self._completion.ids

    @property
    def turn_seed(self) -> int:
        return derive_seed(self._seed, self._turns)
