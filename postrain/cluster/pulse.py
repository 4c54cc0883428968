"""Heartbeats, by which the driver tells a frozen actor from a busy one.

A thread in each actor counts seconds into Ray's key-value store. A busy actor answers no call, but its count goes on.
Beside the count stands the share of its weights that the actor has loaded.
"""

import itertools
import threading
import time
from contextlib import suppress

from ray.exceptions import RayError

from postrain.compat.ray import kv_get, kv_put
from postrain.errors import PostrainError, first_line
from postrain.support.progress import LOADING

_BEAT_S = 1.0


def start_beating(key: str) -> None:
    """Starts a thread that writes a new count under `key` every second, for as long as this process runs."""

    def beat() -> None:
        for count in itertools.count():
            with suppress(RayError):
                kv_put(key, f"{count} {LOADING.done / (LOADING.total or 1)}")
            time.sleep(_BEAT_S)

    threading.Thread(target=beat, daemon=True).start()


def last_beat(key: str, timeout: float) -> bytes | None:
    """Returns the latest count under `key`, or None before the first. It waits `timeout` seconds for Ray's head."""
    try:
        return kv_get(key, timeout)
    except RayError as error:
        raise PostrainError(f"Ray's head does not answer: {first_line(error)}") from None


def loaded_share(key: str) -> float:
    """Returns the share of its weights that an actor has loaded, or 0 if Ray's head does not say at once."""
    with suppress(PostrainError):
        if beat := last_beat(key, _BEAT_S):
            return float(beat.split()[1])
    return 0.0
