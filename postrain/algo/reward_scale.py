"""A run's rewards as the guard sees them: which steps are on another scale, and figures that cannot overflow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

HUGE = 1e6
_SAFE_EXPONENT = 400  # a run's sum of squares of numbers below 2**400 is finite
_STATISTICS = ("reward/min", "reward/mean", "reward/max", "reward/error")


def safe_unit(largest: float) -> float:
    """Returns a power of two to divide rewards by, so that none of their statistics overflows.

    It is 1 unless the `largest` magnitude is absurd.
    """
    _, exponent = math.frexp(largest)
    return 2.0 ** max(0, exponent - _SAFE_EXPONENT)


@dataclass(frozen=True)
class RewardCurve:
    """The rewards of a run, step by step.

    `rows` is `[steps, 4]`: each step's lowest, mean and highest reward, and the mean's standard error.
    """

    rows: np.ndarray

    @classmethod
    def of(cls, history: Sequence[Mapping[str, float]]) -> "RewardCurve":
        """A run without rewards has a flat curve."""
        rows = [[line.get(name, 0.0) for name in _STATISTICS] for line in history]
        return cls(np.array(rows, dtype=float).reshape(-1, 4))

    @property
    def sizes(self) -> np.ndarray:
        """`[steps]`: the magnitude of each step's largest reward."""
        return np.abs(self.rows[:, :3]).max(1)

    @property
    def outsized(self) -> np.ndarray:
        """`[steps]`: whether a step has a huge reward that is also a huge multiple of all of another step's."""
        sizes = self.sizes
        usual = sizes[sizes > 0].min(initial=math.inf)
        return sizes / max(1.0, usual) > HUGE

    @property
    def ordinary(self) -> "RewardCurve":
        """The curve without its outsized steps."""
        return RewardCurve(self.rows[~self.outsized])

    @property
    def unit(self) -> float:
        return safe_unit(self.sizes.max(initial=0))

    def in_units(self) -> np.ndarray:
        """Returns the columns as `[4, steps]`, divided by `unit`."""
        return np.ascontiguousarray(self.rows.T) / self.unit
