"""Lets the engines on one machine hold a single copy of the weights that they have in common."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from postrain.memory.ipc import shared_memory_id
from postrain.support.files import draft_of
from postrain.support.heap import return_free_memory

_SMALLEST = 4096
_NAMING_BYTES = 1 << 20


def share(tensors: Iterable[Tensor], folder: Path) -> None:
    """Maps each tensor from a file that starts with its bytes. The files can be removed once all have done so.

    vLLM pads the vocabulary, so its table can serve a trainer that comes after it. A tensor that `ipc.py` has
    exported stays where the trainer maps it.
    """
    for tensor in tensors:
        if shared_memory_id(tensor) is not None:
            continue
        if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes >= _SMALLEST:
            content = tensor.detach().view(-1).view(torch.uint8)
            path = folder / hashlib.sha256(content[:_NAMING_BYTES].numpy().data).hexdigest()
            if not path.exists():
                (draft := draft_of(path, str(os.getpid()))).write_bytes(content.numpy().data)
                draft.replace(path)  # unflushed, so that it need never reach the disk
            if path.stat().st_size >= tensor.nbytes:
                mapped = torch.from_file(str(path), shared=False, size=tensor.nbytes, dtype=torch.uint8)
                if np.array_equal(mapped.numpy(), content.numpy()):
                    storage: Any = tensor.untyped_storage()
                    storage._swap_data_ptr_(mapped.untyped_storage())  # so that its views move too
                    return_free_memory()  # at once, or the base would be held twice until the last tensor
