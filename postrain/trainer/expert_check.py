"""Compares a stack of packed experts with the checkpoint, value for value. A wrong shard would raise no error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from postrain.nvfp4.codec import GPU_BUFFER_VALUES, Packed
from postrain.nvfp4.formats import NVFP4
from postrain.nvfp4.marlin import MarlinPacked

# For each expert, its matrices in the checkpoint: gate and up, or down.
Originals = Sequence[Sequence[Packed]]
# At under 10 bytes a value, the comparison fits into the memory that the decode buffer takes in an update.
COMPARED_VALUES = GPU_BUFFER_VALUES // 8


def first_wrong_expert(weight: Packed | MarlinPacked, originals: Originals) -> int | None:
    """Returns the place in the stack of the first expert that is not exactly the checkpoint's, or None."""
    count, height, width = weight.shape
    if (count, height, width) != (
        len(originals),
        sum(each.shape[0] for each in originals[0]),
        originals[0][0].shape[1],
    ):
        return 0
    step = max(1, COMPARED_VALUES // (height * width))
    for first in range(0, count, step):
        run = slice(first, min(first + step, count))
        stored = _stacked(originals[run], height, width, weight.global_scale.device)
        wrong = (
            _bytes_differ(weight, run, stored) if isinstance(weight, Packed) else _values_differ(weight, run, stored)
        )
        if True in wrong:
            return first + wrong.index(True)
    return None


def _stacked(originals: Originals, height: int, width: int, device: torch.device) -> Packed:
    """Returns these experts as a trainer that does not share would hold them."""
    stack = NVFP4.empty(len(originals), height, width, torch.float32, device)
    for index, matrices in enumerate(originals):
        rows = height // len(matrices)
        for part, matrix in enumerate(matrices):
            NVFP4.copy_into(stack, index, slice(part * rows, (part + 1) * rows), matrix)
    return stack


def _as_words(tensor: Tensor) -> Tensor:
    """Returns each expert's bytes in the widest integers that fit, which compare several times as fast."""
    content = tensor.view(torch.uint8).view(len(tensor), -1)
    return content if content.shape[-1] % 8 else content.view(torch.int64)


def _bytes_differ(weight: Packed, run: slice, stored: Packed) -> list[bool]:
    pairs = zip(NVFP4.tensors(weight), NVFP4.tensors(stored), strict=True)
    differences = [_as_words(ours[run].contiguous()) != _as_words(theirs) for ours, theirs in pairs]
    return torch.stack([each.any(1) for each in differences]).any(0).tolist()


def _values_differ(weight: MarlinPacked, run: slice, stored: Packed) -> list[bool]:
    """Decodes with the kernel that training uses, so a fault of that kernel on this GPU shows too."""
    from postrain.nvfp4.gpu import decode_experts  # a CPU needs no Triton

    ours, theirs = torch.empty(2, *stored.shape, dtype=torch.float32, device=stored.codes.device)
    decode_experts(weight, run, ours)
    decode_experts(stored, slice(None), theirs)
    ours *= weight.multipliers()[run, None, None]
    theirs *= stored.global_scale[:, None, None]
    return (ours != theirs).flatten(1).any(1).tolist()
