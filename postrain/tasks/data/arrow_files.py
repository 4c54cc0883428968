"""Rows of Parquet files and hub datasets, through the datasets library."""

import glob
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from postrain.errors import PostrainError, first_line
from postrain.tasks.data.json_files import Row

_FOOTER_BYTES = 1 << 20


def _footer_digest(path: Path) -> str:
    """Tells versions of a Parquet file apart. The library's cache goes by the path and the date alone."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _FOOTER_BYTES))
        return hashlib.sha256(file.read()).hexdigest()


def _as_meant(value: Any, feature: Any) -> Any:
    """Gives a ClassLabel's name in place of its number, and 0.1 for the 32-bit float that is nearest to that."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {name: _as_meant(item, feature[name]) for name, item in value.items()}
    if hasattr(feature, "feature"):  # a list of any kind
        return [_as_meant(item, feature.feature) for item in value]
    if hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, float) and getattr(feature, "dtype", None) in ("float16", "float32"):
        return float(str(np.dtype(feature.dtype).type(value)))
    return value


class Dataset:
    """A split of a hub dataset or folder, or else a Parquet file. Its rows are mapped from a copy in the cache."""

    def __init__(self, name: str, subset: str | None, split: str | None) -> None:
        import datasets

        datasets.disable_progress_bars()
        datasets.logging.set_verbosity(datasets.logging.CRITICAL)
        self.name = f"{name} ({split})" if split else name
        try:
            self._rows = (
                datasets.load_dataset(name, subset, split=split)
                if split
                else datasets.Dataset.from_parquet(glob.escape(name), description=_footer_digest(Path(name)))
            )
        except Exception as error:  # datasets, Arrow and the hub each have their own
            what = "is not a file, and did not load as a dataset" if split else "did not load as Parquet"
            raise PostrainError(f"{name} {what}: {first_line(error.__cause__ or error)}") from None
        self.columns = self._rows.column_names
        self._features = self._rows.features
        self.warnings = self._guessed_types()

    def _guessed_types(self) -> list[str]:
        stored_as = self._rows.info.builder_name
        if stored_as == "csv":
            example = "007 becomes 7"
        elif stored_as == "json" and "timestamp" in str(self._features):
            example = "2024-01-01 becomes 2024-01-01 00:00:00"
        else:
            return []
        return [
            f"The datasets library guesses a type for each column of {self.name}, so that {example}. "
            "To keep values as they are written, name the files themselves."
        ]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        try:
            return _as_meant(self._rows[index], self._features)
        except Exception as error:  # each type of column has its own decoder
            raise PostrainError(f"{self.where(index)} cannot be read: {first_line(error)}") from None

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"
