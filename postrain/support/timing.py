"""Times the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

Metrics = dict[str, float]


@contextmanager
def timed(metrics: Metrics, *phases: str) -> Iterator[None]:
    """Adds the block's seconds to `time/PHASE`, for each of the phases."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    for phase in phases:
        metrics[f"time/{phase}"] = metrics.get(f"time/{phase}", 0) + seconds
