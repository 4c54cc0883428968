"""The C allocator keeps freed memory, which other processes on the machine may need."""

import ctypes


def return_free_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
