"""Names the held-out sets, for their metrics."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from postrain.tasks.data.sources import GENERATOR


def _own_name(source: str) -> str:
    path = Path(source.removeprefix(GENERATOR)).expanduser()
    return path.stem if path.is_file() else path.name


def set_names(sources: Sequence[str]) -> list[str]:
    """Returns a name for each of `data.eval`: a file's stem, or the last part of a dataset's or a generator's name.

    Equal names get their folder in front, and if that does not tell them apart, their place in the list behind.

    >>> set_names(["openai/gsm8k", "reasoning_gym:products", "a/math", "b/math"])
    ['gsm8k', 'products', 'a_math', 'b_math']
    """
    names = [re.sub(r"[\x00-\x1f]", "_", _own_name(source)) for source in sources]
    counts = Counter(names)
    pairs = zip(names, sources, strict=True)
    longer = [f"{Path(source).absolute().parent.name}_{name}" if counts[name] > 1 else name for name, source in pairs]
    counts = Counter(longer)
    return [f"{name}_{place}" if counts[name] > 1 else name for place, name in enumerate(longer, 1)]
