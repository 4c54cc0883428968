"""Lets the engines on one machine hold a single copy of the weights that they have in common."""

import ctypes
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from postrain.files import staged

_PAGE = 4096


def share(tensors: Iterable[Tensor], folder: Path) -> None:
    """Maps each tensor from a file that is named after its bytes. The files can be removed once all have done so."""
    for tensor in tensors:
        if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes >= _PAGE:
            content = tensor.detach().view(-1).view(torch.uint8).numpy()
            path = folder / hashlib.sha256(content.data).hexdigest()
            if not path.exists():
                with staged(path) as draft:
                    draft.write_bytes(content.data)
            mapped = torch.from_file(str(path), shared=False, size=tensor.nbytes, dtype=torch.uint8)
            tensor.data = mapped.view(tensor.dtype).view(tensor.shape)
    ctypes.CDLL(None).malloc_trim(0)
