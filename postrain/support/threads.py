"""Shares the cores between PyTorch's threads and other work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def leaving_a_core() -> Iterator[None]:
    """Gives PyTorch one thread fewer in the block. Its threads spin while they wait, so they share a core badly."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
