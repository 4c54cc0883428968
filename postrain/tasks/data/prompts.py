"""Turns rows into tokenized prompts, in an order that depends only on the seed."""

import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice, zip_longest

import numpy as np

from postrain.config import Config, listed
from postrain.errors import PostrainError
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.data import columns
from postrain.tasks.data.eval_sets import set_names
from postrain.tasks.data.identity import Identity, identify
from postrain.tasks.data.mixture import Mixture
from postrain.tasks.data.overlap import HeldOutKeys, SourceSample, find_overlaps
from postrain.tasks.data.rows import Prompt, read_prompt
from postrain.tasks.data.sources import GENERATOR, Source, open_source

_FINGERPRINT_ROWS = 32
_OVERLAP_ROWS = 1000
_OVERLAP_GENERATED_ROWS = 64  # some generators take a second for a few


@dataclass(frozen=True)
class PromptBatch:
    """The prompts of one draw, and how many it passed over as too long."""

    prompts: list[Prompt]
    position: int  # where the next draw starts
    too_long: int
    places: list[int]  # of each prompt in the stream
    carried: tuple[int, ...]  # the earlier places that the next draw takes first


def _prompt_limit(config: Config) -> str:
    return f"rollout.max_prompt_tokens={config.rollout.max_prompt_tokens}"


class Prompts:
    """The training prompts as an endless stream, and the held-out ones.

    The stream has no cursor of its own. The caller keeps a position, so one number is enough to resume or to roll back:

        batch = prompts.draw(position, count=8)
        position = batch.position
    """

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self.warnings: list[str] = []
        names = listed(config.data.train)
        self._train = [self._open(name, held_out=False) for name in names]
        self._order = Mixture(list(map(len, self._train)), config.data.weights, config.run.seed)
        self.epoch = self._order.epoch
        self._drawn: dict[int, Identity] = {}  # by position

        self.held_out_too_long = 0
        self.held_out_sets: list[str] = []  # the name of each held-out prompt's set
        self.held_out = self._read_held_out(
            listed(config.data.eval) or [name for name in names if name.startswith(GENERATOR)]
        )
        self.held_out_keys = HeldOutKeys([identify(prompt, config) for prompt in self.held_out])
        self.overlaps = find_overlaps(self.held_out_keys, list(map(self._sample_source, self._train)))
        self.held_out_is_clean = all(overlap.kept_out for overlap in self.overlaps)

    def _open(self, name: str, held_out: bool) -> Source:
        data = self._config.data
        source = open_source(name, data, held_out)
        if columns.prompt_column(source.columns, data) is None:
            wanted = data.prompt_column or " or ".join(columns.PROMPT_COLUMNS)
            raise PostrainError(f"{source.name} has no column {wanted}, only {source.columns}. Set data.prompt_column.")
        self.warnings += [warning for warning in source.warnings if warning not in self.warnings]
        return source

    def _read_held_out(self, names: list[str]) -> list[Prompt]:
        """Takes the first rows of each source in turns."""
        sources = [self._open(name, held_out=True) for name in names] if self._config.eval.size else []
        turns = zip_longest(*map(self._fitting, sources))
        labels = set_names(names)
        in_turns = ((label, prompt) for turn in turns for label, prompt in zip(labels, turn, strict=True) if prompt)
        chosen = list(islice(in_turns, self._config.eval.size))
        if sources and not chosen:
            raise self._nothing_fits(sources)
        self.held_out_sets = [label for label, _ in chosen]
        if sources and (absent := [label for label in labels if label not in self.held_out_sets]):
            self.warnings.append(
                f"No prompt of {absent[0]} is evaluated. Raise eval.size or rollout.max_prompt_tokens."
            )
        return [prompt for _, prompt in chosen]

    def _sample_source(self, source: Source) -> SourceSample:
        """Reads some rows to compare with the held-out ones: the same at every start, so a resume decides alike."""
        limit = _OVERLAP_GENERATED_ROWS if source.name.startswith(GENERATOR) else _OVERLAP_ROWS
        count = min(limit, len(source)) if self.held_out else 0
        indices = sorted(np.random.default_rng(0).choice(len(source), count, replace=False).tolist())
        rows = [identify(prompt, self._config) for prompt in self._usable((source, index) for index in indices)]
        own = [identify(prompt, self._config) for prompt in self.held_out if prompt.source == source.name]
        return SourceSample(source.name, len(source), rows, count < len(source), own)

    def _usable(self, rows: Iterable[tuple[Source, int]]) -> Iterator[Prompt]:
        """Yields the prompts that fit. It passes over bad rows, which are named if and when they are drawn."""
        for source, index in rows:
            with suppress(PostrainError):
                if self._fits(prompt := self._read(source, index)):
                    yield prompt

    def _fitting(self, source: Source) -> Iterator[Prompt]:
        for index in range(len(source)):
            if self._fits(prompt := self._read(source, index), held_out=True):
                yield prompt
            else:
                self.held_out_too_long += 1

    def _read(self, source: Source, index: int) -> Prompt:
        prompt = read_prompt(source, index, self._config, self._tokenizer)
        if isinstance(prompt.answer, bytes):  # some writers of Parquet do not mark text as such
            with suppress(UnicodeDecodeError):
                return replace(prompt, answer=prompt.answer.decode())
        if isinstance(prompt.answer, datetime):  # as pandas stores a date
            notice = "The answer is a timestamp, whose text includes a time of day. Store it as text to match a date."
            return replace(prompt, notices=(*prompt.notices, notice))
        return prompt

    def _fits(self, prompt: Prompt, held_out: bool = False) -> bool:
        rollout = self._config.rollout
        limits = []  # each with the tokens that it applies to, and its name
        if prompt.demonstration:
            limits.append((prompt.demonstration.longest, rollout.max_length, self.limit))
        if not prompt.demonstration or (held_out and self._config.generates):
            limits.append((len(prompt.ids), rollout.max_prompt_tokens, _prompt_limit(self._config)))
        exceeded = [(tokens, name) for tokens, limit, name in limits if tokens > limit]
        if exceeded and self._config.data.too_long == "refuse":
            tokens, name = exceeded[0]
            raise PostrainError(
                f"{prompt.where} has {tokens} tokens or more, above {name}. Raise that, or set data.too_long=drop."
            )
        return not exceeded

    @property
    def limit(self) -> str:
        """Names the setting that a training row must fit, with its value."""
        whole = f"rollout.max_prompt_tokens + rollout.max_tokens = {self._config.rollout.max_length}"
        return whole if self._config.is_sft else _prompt_limit(self._config)

    def _nothing_fits(self, sources: list[Source]) -> PostrainError:
        names = " and ".join(source.name for source in sources)
        return PostrainError(f"Every prompt of {names} is held out or above {self.limit}.")

    def fingerprint(self) -> str:
        """Returns a digest of the order of prompts, from the sources' sizes and first rows, but not their paths."""
        names = [columns.prompt_column(source.columns, self._config.data) or "" for source in self._train]
        places = map(self._order.at, range(_FINGERPRINT_ROWS))
        first = [self._train[source][index].get(names[source]) for source, index in places]
        facts = [list(map(len, self._train)), self.epoch, first]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    def draw(self, position: int, count: int, carried: Sequence[int] = ()) -> PromptBatch:
        """Returns the next `count` prompts from `position` on, without those that are held out or too long.

        Those at the earlier places `carried`, which were drawn but not trained on, come first.
        """
        prompts: dict[int, Prompt] = {}  # by place
        earlier = deque(carried)
        too_long = 0
        last_found = position
        while len(prompts) < count:
            if position - last_found >= 2 * self.epoch:  # so a whole epoch has passed
                raise self._nothing_fits(self._train)
            if earlier:
                place = earlier.popleft()
            else:
                place = position
                position += 1
            source, index = self._order.at(place)
            prompt = self._read(self._train[source], index)
            if self._fits(prompt):
                identity = identify(prompt, self._config)
                if not self.overlaps[source].skips(identity):
                    self._drawn[place] = identity
                    prompts[place] = prompt
                    last_found = position
            else:
                too_long += 1
        return PromptBatch(list(prompts.values()), position, too_long, list(prompts), tuple(earlier))

    def digests_drawn(self, start: int, end: int) -> set[bytes]:
        """Returns the digests of the prompts that were drawn between two positions. It reads no file."""
        return {digest for position in range(start, end) for digest in self._drawn.get(position, ())}

    def digests_replayed(self, end: int) -> set[bytes]:
        """Returns the digests of what a run trained on up to a position, if its checkpoints list no prompts.

        Such runs left a held-out prompt out only if its source had the name of a training source.
        """
        names = {source.name for source in self._train}
        own = {tuple(prompt.ids) for prompt in self.held_out if prompt.source in names}
        excluded = own if self.held_out_is_clean else set()
        places = map(self._order.at, range(min(end, self.epoch)))
        prompts = self._usable((self._train[source], index) for source, index in places)
        return {
            digest for each in prompts if tuple(each.ids) not in excluded for digest in identify(each, self._config)
        }
