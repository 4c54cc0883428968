"""Fetches a model's files from the Hugging Face hub."""

import io
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, first_line
from postrain.support.progress import progress_in_bytes


def download(name: str, patterns: list[str], is_large: bool) -> Path:
    """Returns the folder in the hub's cache that has the files which match.

    For a large download, it first asks the hub how much is missing.
    """
    from huggingface_hub import is_offline_mode, snapshot_download
    from tqdm import tqdm

    bars: list[tqdm] = []

    class Counter(tqdm):
        """Takes the place of the hub's bars. They know only the files that have been started, and so no time left."""

        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"file": io.StringIO(), "mininterval": float("inf")})
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> bool:
            return True

    def fetched() -> float:
        return max((bar.n for bar in bars if bar.unit == "B"), default=0)

    try:
        files = (
            snapshot_download(name, allow_patterns=patterns, tqdm_class=Counter, dry_run=True)
            if is_large and not is_offline_mode()
            else []
        )
        missing = sum(file.file_size or 0 for file in files if file.will_download)
        with progress_in_bytes(f"Downloading {name}", lambda: (fetched(), max(missing, fetched()))):
            return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Counter))
    except (OSError, ValueError) as error:
        raise PostrainError(f"{name} is not a folder, and the hub did not serve it: {first_line(error)}") from None
