"""Summarizes groups by the step in which they began, which unlike the step that trains on them ignores their length."""

from collections import defaultdict
from collections.abc import Iterable

from postrain.support.timing import Metrics
from postrain.tasks.scoring.arrivals import survivors
from postrain.tasks.summary import Group, summarize

_KEPT = ("reward/mean", "reward/min", "reward/max", "reward/error", "length/truncated", "length/truncated_error")


class Cohorts:
    """With carry-over, a batch has the groups that ended first, so its reward may swing while the policy stands still.

    A cohort is all groups that began in one step. The guard compares cohorts instead of batches.
    """

    def __init__(self) -> None:
        self._began: dict[int, int] = {}  # the step, by the group's place in the stream
        self._scored = defaultdict[int, list[Group]](list)  # by that step

    def begin(self, step: int, places: Iterable[int]) -> None:
        self._began |= dict.fromkeys(places, step)

    def add(self, place: int, group: Group) -> None:
        if (step := self._began.pop(place, None)) is not None:
            self._scored[step].append(group)

    def pop(self, step: int) -> Metrics:
        """Returns the metrics of a cohort whose groups have all been scored, or none if it has no reward."""
        groups = self._scored.pop(step, [])
        if not any(map(survivors, groups)):
            return {}
        summary = summarize(groups)
        return {"step": step} | {name: summary[name] for name in _KEPT}
