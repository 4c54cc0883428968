"""Runs the stand-in for a kernel, on the host, over the device's own memory."""

import ctypes
import os

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# A kernel computes its real result only if none of its tensors has more elements.
MOST_VALUES = 1 << 40 if os.environ.get("SIMULATED_GPU_ALL_VALUES") else 1 << 22

driver = ctypes.CDLL("libcudart.so.13")
driver.simulated_is_mapped.argtypes = [ctypes.c_void_p]
driver.simulated_clear.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
driver.simulated_is_clear.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
count = ctypes.c_long.in_dll(driver, "simulated_launches")
_capturing = ctypes.c_int.in_dll(driver, "simulated_capturing")
_captured = []
_CPU = torch.device("cpu")


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class _Pointer:
    """A tensor as a kernel's arguments hold it: by its address, which does not keep its memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.start = storage.data_ptr()
        self.bytes = storage.nbytes()
        self.dtype = tensor.dtype
        self.offset = tensor.storage_offset()
        self.shape = tensor.shape
        self.stride = tensor.stride()

    def view(self):
        if self.shape.numel() and not driver.simulated_is_mapped(self.start + self.offset * self.dtype.itemsize):
            raise RuntimeError(f"CUDA error: an illegal memory access, to a tensor of shape {list(self.shape)}")
        same = torch._C._construct_storage_from_data_pointer(self.start, _CPU, self.bytes)
        return torch.empty(0, dtype=self.dtype, device=_CPU).set_(same, self.offset, self.shape, self.stride)


def _pointer(tensor):
    return _Pointer(tensor) if tensor.is_cuda else tensor


def on_host(tensor):
    """A CPU tensor over the same memory."""
    return _Pointer(tensor).view() if tensor.is_cuda else tensor


def clear(tensor):
    """Zeroes a tensor, and gives its pages back to the system."""
    if torch.ops.aten.is_non_overlapping_and_dense(tensor):
        driver.simulated_clear(tensor.data_ptr(), tensor.nbytes)


def is_clear(tensor):
    """Whether all is zero from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return not tensor.numel() or driver.simulated_is_clear(tensor.data_ptr(), span * tensor.itemsize)


def launch(kernel, *args, **kwargs):
    """Calls `kernel` with host views of the tensors: now, or at each replay of the graph that is being captured."""
    with _disable_current_modes(), torch.inference_mode():
        if _capturing.value:
            _captured.append((kernel, tree_map_only(torch.Tensor, _pointer, (args, kwargs))))
        else:
            args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
            kernel(*args, **kwargs)


def require_on_device(name, *arguments):
    for tensor in tensors_in(arguments):
        if not tensor.is_cuda and tensor.numel() and not tensor.is_pinned():
            raise RuntimeError(f"The kernel {name} was given a CPU tensor of shape {list(tensor.shape)}.")


def record_graphs():
    graph = torch.cuda.CUDAGraph
    end_capture = graph.capture_end
    replay = graph.replay

    def end_and_keep(self):
        end_capture(self)
        self.stand_ins = _captured.copy()
        _captured.clear()

    def replay_stand_ins(self):
        replay(self)
        with _disable_current_modes(), torch.inference_mode():
            for kernel, arguments in self.stand_ins:
                args, kwargs = tree_map_only(_Pointer, _Pointer.view, arguments)
                kernel(*args, **kwargs)

    graph.capture_end = end_and_keep
    graph.replay = replay_stand_ins
