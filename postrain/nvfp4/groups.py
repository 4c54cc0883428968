"""How the rows of a grouped matrix product are divided among experts."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor


class Groups:
    """Expert `e` multiplies rows `bounds[e]` to `bounds[e + 1]`. The counts are on the host, so nothing here syncs."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.bounds = [0, *accumulate(counts)]
        self._ends: Tensor | None = None

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def occupied(self) -> Iterator[tuple[int, slice]]:
        """Each expert that has rows, with those rows."""
        return ((e, slice(start, end)) for e, (start, end) in enumerate(pairwise(self.bounds)) if end > start)

    @cached_property
    def spans(self) -> np.ndarray:
        """`[experts, 2]`: each one's first row and the end of its rows."""
        return np.array(list(pairwise(self.bounds)), np.int64)

    def ends(self, device: torch.device) -> Tensor:
        if self._ends is None:
            self._ends = torch.tensor(self.bounds[1:], dtype=torch.int32).to(device, non_blocking=True)
        return self._ends
