"""Puts a step's large data into Ray's object store, whose pages all processes of a node share."""

from functools import cached_property
from typing import Any

import numpy as np
import ray

from postrain.errors import PostrainError, first_line
from postrain.samples import Routes


def stored[Value](value: Value) -> Value:
    """Stores a value once, and returns a stand-in to pass to any number of remote calls."""
    try:
        return ray.put(value)
    except ray.exceptions.RayError as error:
        advice = "Enlarge /dev/shm, or lower rollout.prompts_per_step."
        raise PostrainError(f"Ray's object store did not take the batch: {first_line(error)} {advice}") from None


class StoredRoutes:
    """An episode's routes, which stay in the object store while the episode travels.

    A step's routes can be gigabytes. Inside the batch that the trainer is sent, they would be stored a second time.
    """

    def __init__(self, routes: Routes) -> None:
        self._length = len(routes)
        self._reference = stored(routes)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._array[key]

    @cached_property
    def _array(self) -> np.ndarray:
        """A read-only view of the store's own pages."""
        return ray.get(self._reference)

    def __getstate__(self) -> dict[str, Any]:
        return {"_length": self._length, "_reference": self._reference}
