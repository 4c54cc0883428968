"""Tells the C allocator when to keep freed memory and when to return it to the system.

Memory that it keeps is quick to use again, but other processes on the machine may need it.
"""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_free_memory() -> None:
    """Keeps up to 1 GB at the heap's end until `return_free_memory`, which spares large temporaries page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_free_memory() -> None:
    """Gives the heap's free pages back to the system now."""
    ctypes.CDLL(None).malloc_trim(0)
