"""An endless order over the rows of several sources, in which any position can be looked up directly."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from postrain.samples import derive_seed


class Mixture:
    """Says which row of which source stands at each position of the training stream.

    Sources take turns evenly by weight, or else by size. Each is shuffled anew whenever it runs out.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, seed: int) -> None:
        self._sizes = sizes
        self._seed = seed
        exact = [Fraction(str(weight)) for weight in weights or sizes]
        self._shares = [weight / sum(exact[i:]) for i, weight in enumerate(exact)]  # of what earlier sources leave
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        # The positions in which every source runs out at least once.
        self.epoch = max(math.ceil(size * sum(exact) / weight) for size, weight in zip(sizes, exact, strict=True))

    def at(self, position: int) -> tuple[int, int]:
        """Returns the number of the source at this position, and that of the row in it."""
        source = 0
        while (taken := int(position * self._shares[source])) == int((position + 1) * self._shares[source]):
            source = source + 1
            position = position - taken
        epoch, offset = divmod(taken, self._sizes[source])
        if source not in self._orders or self._orders[source][0] != epoch:
            seed = derive_seed(self._seed, f"order {source}" if source else "order", epoch)
            self._orders[source] = epoch, np.random.default_rng(seed).permutation(self._sizes[source])
        return source, int(self._orders[source][1][offset])
