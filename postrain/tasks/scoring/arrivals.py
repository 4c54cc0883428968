"""Hands a batch's groups from the sampling to the reward functions, each as soon as its episodes have ended."""

from collections.abc import Iterator
from concurrent.futures import Future

from postrain.tasks.summary import Group


def survivors(group: Group) -> Group:
    """Returns the episodes that have not failed."""
    return [episode for episode in group if not episode.failure]


class ArrivingGroups:
    """One thread adds `count` groups in any order. Any number of others read them, and wait for those to come."""

    def __init__(self, count: int) -> None:
        self._arrivals = [Future[tuple[int, Group]]() for _ in range(count)]
        self._unfilled = iter(self._arrivals)

    def add(self, index: int, group: Group) -> None:
        next(self._unfilled).set_result((index, group))

    def abandon(self) -> None:
        """Makes the readers raise `CancelledError` where they would wait."""
        for arrival in self._unfilled:
            arrival.cancel()

    def __iter__(self) -> Iterator[tuple[int, Group]]:
        """Yields each group with its index in the batch, in the order of arrival."""
        return (arrival.result() for arrival in self._arrivals)

    def in_order(self) -> list[Group]:
        """Waits for all groups, and returns them by index."""
        groups = dict(self)
        return [groups[index] for index in range(len(groups))]
