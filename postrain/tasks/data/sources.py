"""Rows of data, from a file, a hub dataset or a reasoning-gym generator."""

from pathlib import Path
from typing import Any, Protocol

from postrain.config import DataConfig
from postrain.errors import PostrainError, suggest
from postrain.tasks.data.arrow_files import Dataset
from postrain.tasks.data.columns import prompt_column
from postrain.tasks.data.csv_files import Csv
from postrain.tasks.data.json_files import JsonLines, JsonList, Row

GENERATOR = "reasoning_gym:"
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")


class Source(Protocol):
    """Rows that can be read by their number. Each kind of file has a class of this form."""

    name: str
    columns: list[str]
    warnings: list[str]  # where the source may not have been read as it was meant

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """Returns the row's place, such as its file and line, for a message."""


class ReasoningGymSource:
    """The items of a reasoning-gym task, each of which is generated when it is read."""

    def __init__(self, name: str, settings: dict[str, Any], seed: int, size: int) -> None:
        from reasoning_gym.factory import DATASETS, create_dataset

        self.name = name
        self.warnings: list[str] = []
        task = name.removeprefix(GENERATOR)
        self.columns = ["prompt", "answer", "metadata"]
        if task not in DATASETS:
            raise PostrainError(f"reasoning-gym has no task {task}. {suggest(task, DATASETS)}")
        try:
            self._items = create_dataset(task, **settings, seed=seed, size=size)
        except (TypeError, ValueError, AssertionError) as error:
            raise PostrainError(f"data.generator={settings} does not suit {task}: {error}") from None

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Row:
        item = self._items[index]
        prompt = [{"role": "user", "content": item["question"]}]
        return {"prompt": prompt, "answer": item["answer"], "metadata": item["metadata"]}

    def where(self, index: int) -> str:
        return f"{self.name}, item {index}"


def _open_file(path: Path, config: DataConfig) -> Source:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise PostrainError(f"{path} must end in one of {', '.join(_SUFFIXES)}.")
    if suffix == ".parquet":
        return Dataset(str(path), None, None)
    if suffix in (".csv", ".tsv"):
        return Csv(path, lambda names: prompt_column(names, config))
    with path.open("rb") as file:
        one_per_line = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    return JsonLines(path) if suffix != ".json" or one_per_line else JsonList(path)


def open_source(name: str, config: DataConfig, held_out: bool) -> Source:
    """Opens one name of `data.train` or `data.eval`. `held_out` chooses a dataset's split or a generator's seed."""
    path = Path(name).expanduser()
    source: Source
    if name.startswith(GENERATOR):
        # reasoning-gym seeds each item with seed + index, so the two sets must be a whole size apart.
        source = ReasoningGymSource(name, config.generator, config.generator_size * held_out, config.generator_size)
    elif path.is_file():
        source = _open_file(path, config)
    elif path.is_dir() or (
        name.count("/") == 1 and not name.startswith(("/", ".", "~")) and path.suffix not in _SUFFIXES
    ):
        source = Dataset(str(path), config.subset, config.eval_split if held_out else config.train_split)
    else:
        raise PostrainError(f"There is no file {name}. Name a data file, a hub dataset or {GENERATOR}TASK.")
    if not len(source):
        raise PostrainError(f"{source.name} has no rows.")
    return source
