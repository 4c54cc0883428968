"""Chooses the samples that the page shows, and brings each into the form of a conversation."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from postrain.store.run_folder import RunFolder, read_sample_file

TRAINING = "training"
# What one page holds, so that it opens quickly however long the run is.
_SAMPLES = 2000
_CHARACTERS = 20_000_000
_FILE_BYTES = 500_000_000  # that are read for it
_FILES = 24  # of the training steps, and of the evaluations
_LEAST_TEXT = 4000  # characters of one message

Record = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: Sequence[str] = ()
    in_prompt: bool = False


@dataclass(frozen=True)
class ShownSample:
    """A line of a file of samples. Runs of earlier releases lack some of its fields."""

    step: int
    set_name: str  # a held-out set's, or `TRAINING`
    record: Record
    turns: list[Turn]

    @property
    def question(self) -> str:
        return next((turn.content for turn in reversed(self.turns) if turn.in_prompt), "")

    @property
    def last_words(self) -> str:
        last = self.turns[-1]
        return "" if last.in_prompt else last.content or " ".join(last.calls)


@dataclass(frozen=True)
class Selection:
    samples: list[ShownSample]
    is_complete: bool  # whether these are all that the run has, or all of the steps that were asked for


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spread[T](items: Sequence[T], count: int) -> list[T]:
    """Returns up to `count` items at even distances, with the last among them and, from two on, the first."""
    if count >= len(items):
        return list(items)
    return [items[len(items) - 1 - (len(items) - 1) * i // max(1, count - 1)] for i in reversed(range(count))]


def _shortened(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... {len(text) - limit} characters ...]\n{text[-(limit // 2) :]}"


def _call(call: Record) -> str:
    function = call.get("function") or call
    return f"{function.get('name')}({as_text(function.get('arguments', ''))})"


def _turns(record: Record, characters: int | None) -> list[Turn]:
    prompt = record.get("agent_prompt") or record.get("prompt", "")
    before = [{"role": "prompt", "content": prompt}] if isinstance(prompt, str) else prompt
    after = record.get("messages", [{"role": "assistant", "content": record.get("completion", "")}])
    limit = characters and max(_LEAST_TEXT, characters // (len(before) + len(after)))
    return [
        Turn(
            role=message["role"],
            content=_shortened(as_text(message.get("content") or ""), limit),
            reasoning=_shortened(as_text(message.get("reasoning_content") or ""), limit),
            calls=[_shortened(_call(call), limit) for call in message.get("tool_calls") or ()],
            in_prompt=number < len(before),
        )
        for number, message in enumerate([*before, *after])
    ]


def _of_file(step: int, path: Path, count: int | None, characters: int | None) -> Selection:
    """Takes up to `count` samples of a file, from all over its rewards, and keeps their order."""
    records = read_sample_file(path)
    ranked = sorted(range(len(records)), key=lambda i: (records[i]["reward"] is not None, records[i]["reward"]))
    chosen = [records[i] for i in sorted(_spread(ranked, count or len(ranked)))]
    samples = [ShownSample(step, each.get("set", TRAINING), each, _turns(each, characters)) for each in chosen]
    return Selection(samples, len(chosen) == len(records))


def select_samples(folder: RunFolder, steps: Collection[int], runs: int) -> Selection:
    """Returns all samples of the given steps, or else as many as fit on a page that so many runs share."""
    kinds = [list(folder.sample_files().items()), list(folder.eval_files().items())]
    if steps:
        parts = [_of_file(step, path, None, None) for kind in kinds for step, path in kind if step in steps]
        return Selection([sample for part in parts for sample in part.samples], True)
    files = []
    for kind in filter(None, kinds):
        readable = _FILE_BYTES // (2 * runs * max(1, kind[-1][1].stat().st_size))
        files += _spread(kind, max(2, min(_FILES, readable)))
    count = max(2, _SAMPLES // (runs * len(files) or 1))
    characters = _CHARACTERS // (runs * len(files) * count or 1)
    parts = [_of_file(step, path, count, characters) for step, path in sorted(files)]
    is_complete = len(files) == sum(map(len, kinds)) and all(part.is_complete for part in parts)
    return Selection([sample for part in parts for sample in part.samples], is_complete)
