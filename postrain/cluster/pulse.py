"""Each actor counts seconds into Ray's key-value store, which tells a frozen process from a busy one."""

import itertools
import threading
import time
from contextlib import suppress

from ray.exceptions import RayError
from ray.experimental import internal_kv

from postrain.errors import PostrainError, first_line

_NAMESPACE = b"postrain"
_BEAT_S = 1.0


def start_beating(key: str) -> None:
    def beat() -> None:
        for count in itertools.count():
            with suppress(RayError):
                internal_kv._internal_kv_put(key, str(count), namespace=_NAMESPACE)
            time.sleep(_BEAT_S)

    threading.Thread(target=beat, daemon=True).start()


def last_beat(key: str, timeout: float) -> bytes | None:
    try:
        return internal_kv.internal_kv_get_gcs_client().internal_kv_get(key.encode(), _NAMESPACE, timeout)
    except RayError as error:
        raise PostrainError(f"Ray's head does not answer: {first_line(error)}") from None
