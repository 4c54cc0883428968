"""Freed memory is quick to use again while the C allocator keeps it, but other processes on the machine may need it."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_free_memory() -> None:
    """Until `return_free_memory`, up to 1 GB at the heap's end. Large temporaries then cause no page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
