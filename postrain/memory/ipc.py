"""Lets another process on the same device map a tensor: by CUDA IPC on a GPU, and through a memory file on a CPU.

A memory file has no name in any file system, so the size of /dev/shm does not limit it, and it ends with the last
process that maps it. Another process opens it through the owner's entry in /proc.
"""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from postrain.support.heap import return_free_memory

_FILE_LABEL = "postrain-experts"
_descriptors: dict[str, int] = {}  # of the memory files that this process offers, by `shared_memory_id`
_host_mappings: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()  # by storage: its address and file
_gpu_memory_ids: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # by storage


@dataclass(frozen=True)
class CudaHandle:
    """A tensor in another process's GPU memory. It can be opened once."""

    memory_id: str
    reduced: tuple[Any, Any]  # PyTorch's function that maps it, and that function's arguments

    def open(self) -> Tensor:
        rebuild, arguments = self.reduced
        tensor = rebuild(*arguments)
        _gpu_memory_ids[tensor.untyped_storage()] = self.memory_id
        return tensor


@dataclass(frozen=True)
class HostHandle:
    """A tensor in another process's memory file."""

    path: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def open(self) -> Tensor:
        content = _mapped(self.path)
        _host_mappings[content.untyped_storage()] = content.data_ptr(), str(Path(self.path).stat().st_ino)
        return content.view(self.dtype).as_strided(self.shape, self.stride, self.offset)


TensorHandle = CudaHandle | HostHandle


def export_tensor(tensor: Tensor, twin: TensorHandle | None = None) -> TensorHandle:
    """Returns a handle that another process can open for as long as this one lives.

    On a CPU the tensor first moves into a memory file, with all of its views. If `twin` is another process's tensor
    with the same bytes, it moves into that one's file instead, so that the machine holds them once.
    """
    tensor = tensor.detach()
    storage: Any = tensor.untyped_storage()
    if tensor.is_cuda:
        return CudaHandle(_gpu_memory_ids.setdefault(storage, uuid.uuid4().hex), reduce_tensor(tensor))
    if shared_memory_id(tensor) is None:
        descriptor = _file_with(torch.empty(0, dtype=torch.uint8).set_(storage), twin)
        storage._swap_data_ptr_(_mapped(f"/proc/self/fd/{descriptor}").untyped_storage())
        memory_id = str(os.fstat(descriptor).st_ino)
        _host_mappings[storage] = storage.data_ptr(), memory_id
        _descriptors[memory_id] = descriptor
        return_free_memory()  # at once, or all tensors would be held twice until the last has moved
    descriptor = _descriptors[str(shared_memory_id(tensor))]
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return HostHandle(path, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def shared_memory_id(tensor: Tensor) -> str | None:
    """Names the memory of an exported or opened tensor, alike in all processes. Any other tensor gives None."""
    if tensor.is_cuda:
        return _gpu_memory_ids.get(tensor.untyped_storage())
    address, memory_id = _host_mappings.get(tensor.untyped_storage(), (None, None))
    return memory_id if address == tensor.untyped_storage().data_ptr() else None


def _mapped(path: str) -> Tensor:
    """Maps a file's bytes. The pages are the file's own, but a stray write would reach no other process."""
    return torch.from_file(path, shared=False, size=Path(path).stat().st_size, dtype=torch.uint8)


def _file_with(content: Tensor, twin: TensorHandle | None) -> int:
    """Opens a memory file that holds these bytes."""
    if isinstance(twin, HostHandle) and np.array_equal(_mapped(twin.path).numpy(), content.numpy()):
        return os.open(twin.path, os.O_RDONLY)
    descriptor = os.memfd_create(_FILE_LABEL)
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(content.numpy().data)
    return descriptor


@dataclass(frozen=True)
class ExpertHandles:
    """A sampler rank's packed experts, for the trainer rank on its device.

    `stacks` has the codes, block scales and global scales of each stack, in the layout of the sampler's kernels. A
    stack goes by the name of its first projection, such as `model.layers.3.mlp.experts.gate_proj` for gate and up.
    """

    experts: range  # their global numbers
    stacks: dict[str, tuple[TensorHandle, ...]]
