"""How the rows of a grouped matrix product are divided among experts."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor


class Groups:
    """Expert `e` multiplies rows `bounds[e]` to `bounds[e + 1]`. The counts are on the host, so nothing here syncs."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._counts = tuple(counts)
        self.rows = sum(counts)
        self._ends: dict[torch.device, Tensor] = {}
        self._tiles: dict[tuple[int, torch.device], Tensor] = {}

    def __len__(self) -> int:
        return len(self._counts)

    @cached_property
    def bounds(self) -> list[int]:
        return [0, *accumulate(self._counts)]

    def of(self, matrices: Tensor) -> "Groups":
        """Returns these groups for a stack with a matrix for each, and one group for a matrix that all share."""
        return one_group(self.rows) if len(matrices) == 1 else self

    def occupied(self) -> Iterator[tuple[int, slice]]:
        """Yields each expert that has rows, with those rows."""
        return ((e, slice(start, end)) for e, (start, end) in enumerate(pairwise(self.bounds)) if end > start)

    @cached_property
    def bounds_tensor(self) -> Tensor:
        """The bounds as the CPU's kernels take them."""
        return torch.tensor(self.bounds, device="cpu")

    def ends(self, device: torch.device) -> Tensor:
        """Returns `[experts]` int32: the end of each expert's rows, as a grouped GEMM takes them."""
        if device not in self._ends:
            self._ends[device] = torch.tensor(self.bounds[1:], dtype=torch.int32).to(device, non_blocking=True)
        return self._ends[device]

    def tiles(self, size: int, device: torch.device) -> Tensor:
        """Returns `[tiles, 3]`: for each stretch of up to `size` rows, its expert, first row and expert's end."""
        if (size, device) not in self._tiles:
            tiles = [(e, at, rows.stop) for e, rows in self.occupied() for at in range(rows.start, rows.stop, size)]
            self._tiles[size, device] = torch.tensor(tiles, dtype=torch.int32).to(device, non_blocking=True)
        return self._tiles[size, device]


class GroupsFromTensor(Groups):
    """Groups whose bounds a CPU's kernel has written. Python reads them only on demand, as that ends a graph."""

    def __init__(self, bounds: Tensor, rows: int) -> None:
        super().__init__(())
        self.bounds_tensor = bounds
        self.rows = rows

    def __len__(self) -> int:
        return self.bounds_tensor.numel() - 1

    @cached_property
    def bounds(self) -> list[int]:
        return self.bounds_tensor.tolist()


@lru_cache(maxsize=64)
def one_group(rows: int) -> Groups:
    return Groups([rows])
