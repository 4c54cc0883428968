"""Turns rows into tokenized prompts, in an order that depends only on the seed."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from postrain.config import Config, listed
from postrain.errors import PostrainError
from postrain.tasks import columns
from postrain.tasks.mixture import Mixture
from postrain.tasks.rows import Prompt, read_prompt
from postrain.tasks.sources import GENERATOR, Source, open_source
from postrain.tasks.text import Tokenizer

_FINGERPRINT_ROWS = 32


@dataclass(frozen=True)
class Drawn:
    prompts: list[Prompt]
    position: int  # where the next draw starts
    too_long: int


class Prompts:
    """The training prompts as an endless stream, and the held-out ones."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        names = listed(config.data.train)
        self._train = [self._open(name, held_out=False) for name in names]
        self._order = Mixture(list(map(len, self._train)), config.data.weights, config.run.seed)
        self.epoch, self.held_out_too_long = self._order.epoch, 0
        held_out = listed(config.data.eval) or [name for name in names if name.startswith(GENERATOR)]
        sources = [self._open(name, held_out=True) for name in held_out] if config.eval.size else []
        in_turns = (prompt for turn in zip_longest(*map(self._fitting, sources)) for prompt in turn if prompt)
        self.held_out = list(islice(in_turns, config.eval.size))
        if sources and not self.held_out:
            raise self._nothing_fits(sources)
        # A generator may well come up with a held-out question again, and a file has no splits.
        sizes = {source.name: len(source) for source in self._train}
        shared = [prompt for prompt in self.held_out if prompt.source in sizes]
        files = [prompt.source for prompt in shared if not prompt.source.startswith(GENERATOR)]
        self.held_out_is_clean = all(sizes[name] >= 2 * files.count(name) for name in set(files))
        self._excluded = {tuple(prompt.ids) for prompt in shared} if self.held_out_is_clean else set()

    def _open(self, name: str, held_out: bool) -> Source:
        data = self._config.data
        source = open_source(name, data, held_out)
        if columns.prompt_column(source.columns, data) is None:
            wanted = data.prompt_column or " or ".join(columns.PROMPT_COLUMNS)
            raise PostrainError(f"{source.name} has no column {wanted}, only {source.columns}. Set data.prompt_column.")
        return source

    def _fitting(self, source: Source) -> Iterator[Prompt]:
        for index in range(len(source)):
            if self._fits(prompt := self._read(source, index)):
                yield prompt
            else:
                self.held_out_too_long += 1

    def _read(self, source: Source, index: int) -> Prompt:
        return read_prompt(source, index, self._config, self._tokenizer)

    def _fits(self, prompt: Prompt) -> bool:
        limit = self._config.rollout.max_prompt_tokens
        if len(prompt.ids) > limit and self._config.data.too_long == "refuse":
            raise PostrainError(
                f"{prompt.where} has {len(prompt.ids)} tokens, more than rollout.max_prompt_tokens={limit}. "
                "Raise that, or set data.too_long=drop."
            )
        return len(prompt.ids) <= limit

    def _nothing_fits(self, sources: list[Source]) -> PostrainError:
        limit, names = self._config.rollout.max_prompt_tokens, " and ".join(source.name for source in sources)
        return PostrainError(f"Every prompt of {names} is held out or above rollout.max_prompt_tokens={limit}.")

    def fingerprint(self) -> str:
        """Of the order of prompts, from the sources' sizes and the first few rows. Where they lie does not matter."""
        names = [columns.prompt_column(source.columns, self._config.data) or "" for source in self._train]
        places = map(self._order.at, range(_FINGERPRINT_ROWS))
        first = [self._train[source][index].get(names[source]) for source, index in places]
        facts = [list(map(len, self._train)), self.epoch, first]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    def draw(self, position: int, count: int) -> Drawn:
        prompts: list[Prompt] = []
        too_long, last_found = 0, position
        while len(prompts) < count:
            if position - last_found >= 2 * self.epoch:  # so a whole epoch has passed
                raise self._nothing_fits(self._train)
            source, index = self._order.at(position)
            prompt = self._read(self._train[source], index)
            position += 1
            if not self._fits(prompt):
                too_long += 1
            elif tuple(prompt.ids) not in self._excluded:
                prompts.append(prompt)
                last_found = position
        return Drawn(prompts, position, too_long)
