"""Heartbeats, by which the driver tells a frozen actor from a busy one.

A thread in each actor counts seconds into Ray's key-value store. A busy actor answers no call, but its count goes on.
"""

import itertools
import threading
import time
from contextlib import suppress

from ray.exceptions import RayError

from postrain.compat.ray import kv_get, kv_put
from postrain.errors import PostrainError, first_line

_BEAT_S = 1.0


def start_beating(key: str) -> None:
    """Starts a thread that writes a new count under `key` every second, for as long as this process runs."""

    def beat() -> None:
        for count in itertools.count():
            with suppress(RayError):
                kv_put(key, str(count))
            time.sleep(_BEAT_S)

    threading.Thread(target=beat, daemon=True).start()


def last_beat(key: str, timeout: float) -> bytes | None:
    """Returns the latest count under `key`, or None before the first. It waits `timeout` seconds for Ray's head."""
    try:
        return kv_get(key, timeout)
    except RayError as error:
        raise PostrainError(f"Ray's head does not answer: {first_line(error)}") from None
