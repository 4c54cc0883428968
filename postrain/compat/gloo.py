"""Keeps gloo's idle threads from slowing down the work on a few cores."""

from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from postrain.compat.patching import patched


@cache
def _shared_device() -> Any:
    return dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")


class _Group(dist.ProcessGroupGloo):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **others: Any) -> None:
        if size > 1:
            super().__init__(store, rank, size, timeout, **others)
            return
        options = self._Options()  # type: ignore[attr-defined]
        options._devices = [_shared_device()]
        options._timeout = timeout
        super().__init__(store, rank, size, options)


def one_thread_for_lone_groups() -> AbstractContextManager[None]:
    """Makes the block's gloo groups of one rank share the thread that waits for their connections.

    Each would have its own, which wakes 100 times a second. The engines make dozens of such groups, and every time
    that a thread interrupts one core of a kernel, the other cores wait for it.
    """
    return patched(distributed_c10d, "ProcessGroupGloo", _Group)
