"""A run's rewards as the guard sees them: which steps are on another scale, and figures that cannot overflow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

HUGE = 1e6
_SAFE_EXPONENT = 400  # a run's sum of squares of numbers below 2**400 is finite
_STATISTICS = itemgetter("reward/min", "reward/mean", "reward/max", "reward/error")


def safe_unit(largest: float) -> float:
    """A power of two, in units of which no statistic of rewards overflows. It is 1 for all but absurd ones."""
    _, exponent = math.frexp(largest)
    return 2.0 ** max(0, exponent - _SAFE_EXPONENT)


@dataclass(frozen=True)
class RewardCurve:
    """A row for each step: its lowest, mean and highest reward, and the mean's standard error."""

    rows: np.ndarray

    @classmethod
    def of(cls, history: Sequence[Mapping[str, float]]) -> "RewardCurve":
        return cls(np.array(list(map(_STATISTICS, history)), dtype=float).reshape(-1, 4))

    @property
    def sizes(self) -> np.ndarray:
        """The magnitude of each step's largest reward."""
        return np.abs(self.rows[:, :3]).max(1)

    @property
    def outsized(self) -> np.ndarray:
        """For each step, whether it has a huge reward that is also a huge multiple of all of another step's."""
        sizes = self.sizes
        usual = sizes[sizes > 0].min(initial=math.inf)
        return sizes / max(1.0, usual) > HUGE

    @property
    def ordinary(self) -> "RewardCurve":
        return RewardCurve(self.rows[~self.outsized])

    @property
    def unit(self) -> float:
        return safe_unit(self.sizes.max(initial=0))

    def in_units(self) -> np.ndarray:
        """`[4, steps]`: the columns, divided by `unit`."""
        return np.ascontiguousarray(self.rows.T) / self.unit
