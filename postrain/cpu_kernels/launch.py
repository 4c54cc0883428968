"""Compiles a kernel, and runs it on PyTorch's OpenMP threads.

Every thread runs the whole kernel, and takes numbered tasks from a shared counter until none is left. A launch takes a
few microseconds, which matters because a decoding step makes hundreds.
"""

import ctypes
import hashlib
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import torch
from llvmlite import binding
from numba import njit, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from postrain.cpu_kernels.vectors import CACHE_LINE, I64, Builder, inlined

_OPTIONS = {"error_model": "numpy", "_nrt": False}
# The block that a kernel gets: the next task, the next thread's scratch memory, that memory's size, and the arguments.
_NEXT_SCRATCH = 8
_SCRATCH_BYTES = 16
_ARGUMENTS = 24
_PARALLEL_WORK = 1 << 16  # values; less is done before a second core would have them in its cache

_run_on_threads = ctypes.CDLL(None).GOMP_parallel
_run_on_threads.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
_run_on_threads.restype = None
_of_this_thread = threading.local()

Recorder = Callable[[Callable[[], None]], None]


def _compiled(function: Callable[..., Any], fastmath: set[str]) -> Any:
    dispatcher = njit(function, fastmath=fastmath, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    resolve = dispatcher.get_call_template  # which would compile the function again for each constant argument
    dispatcher.get_call_template = lambda kinds, keywords: resolve(tuple(map(types.unliteral, kinds)), keywords)
    return dispatcher


def compiled(function: Callable[..., Any]) -> Any:
    """Marks a function that kernels call."""
    return _compiled(function, {"contract"})


def compiled_sum(function: Callable[..., Any]) -> Any:
    """Marks a function that kernels call, whose sums may run in vectors. Their order depends on their length only."""
    return _compiled(function, {"contract", "reassoc"})


@inlined
def next_task(b: Builder, block: Any) -> Any:
    return b.atomic_rmw("add", b.pointer(block, I64), I64(1), "monotonic")


@inlined
def take_scratch(b: Builder, block: Any) -> Any:
    """Returns the address of this thread's scratch memory. A kernel calls it once."""
    counter = b.pointer(b.at(block, _NEXT_SCRATCH), I64)
    return b.atomic_rmw("add", counter, b.get(I64, b.at(block, _SCRATCH_BYTES)), "monotonic")


def _numba_type(kind: Any) -> Any:
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    return types.BaseTuple.from_types([_numba_type(field) for field in get_type_hints(kind).values()], kind)


def _codes(kind: Any) -> str:
    """Returns the `struct` module's format for a type."""
    return {int: "q", float: "d"}.get(kind) or "".join(map(_codes, get_type_hints(kind).values()))


def reader(kind: Any) -> Any:
    """Returns `read(block, index)` for a kernel whose arguments are of this type. It is a named tuple, maybe nested."""
    result = _numba_type(kind)
    size = struct.calcsize(_codes(kind))

    @intrinsic
    def read(_typing: Any, _block: Any, _index: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            b = Builder(builder)
            block, index = arguments
            return b.get(context.get_value_type(result), b.at(b.at(block, _ARGUMENTS), index, size))

        return result(types.intp, types.intp), generate

    return read


@cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()


def _scratch(size: int) -> int:
    """Returns the address of at least `size` bytes, which are this Python thread's until its next launch."""
    if size > getattr(_of_this_thread, "size", -1):
        _of_this_thread.memory = np.empty(size + CACHE_LINE, np.uint8)
        _of_this_thread.address = whole_lines(_of_this_thread.memory.ctypes.data)
        _of_this_thread.size = size
    return _of_this_thread.address


def recorder() -> Recorder | None:
    """Returns the recorder of this thread's launches, inside `recording`."""
    return getattr(_of_this_thread, "recorder", None)


@contextmanager
def recording(new: Recorder | None) -> Iterator[None]:
    """Gives a recorder each launch that this thread makes in the block, as a function that repeats it."""
    before = recorder()
    _of_this_thread.recorder = new
    try:
        yield
    finally:
        _of_this_thread.recorder = before


class _Launch:
    """A kernel with its arguments, which can be run again and again."""

    def __init__(self, address: int, block: bytes, threads: int) -> None:
        self._address = address
        self._block = block
        self._threads = threads
        self._buffer = ctypes.create_string_buffer(len(block))
        self._scratch = _of_this_thread.memory  # which the block points into

    def __call__(self) -> None:
        self._buffer.raw = self._block  # a run changes its counters
        _run_on_threads(self._address, self._buffer, self._threads, 0)


def whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


class Kernel:
    """A function `body(block)` that is compiled on first use, and kept in numba's cache on disk.

    It reads its arguments with `reader(kind)`. The caller gives them flat, in the order of the fields, and keeps the
    tensors that they point to alive.
    """

    def __init__(self, body: Callable[[int], None], kind: Any) -> None:
        self._body = body
        self._codes = _codes(kind)

    @cached_property
    def _function(self) -> Any:
        binding.initialize_native_asmparser()
        function = CFunc(self._body, ((types.intp,), types.void), {}, dict(_OPTIONS))
        function.enable_caching()
        function._cache._cache_file._source_stamp = _source_digest()  # numba would watch only the body's own file
        function.compile()
        return function

    def compile(self) -> int:
        """Compiles the kernel or loads it from the cache, and returns its address."""
        return self._function.address

    def __call__(self, arguments: Sequence[float], scratch_bytes: int, work: int) -> None:
        """Runs the kernel. `arguments` may be several of its kind, and `work` is about how many values it touches."""
        threads = torch.get_num_threads() if work >= _PARALLEL_WORK else 1
        scratch_bytes = whole_lines(scratch_bytes)
        codes = "qqq" + self._codes * (len(arguments) // len(self._codes))
        block = struct.pack(codes, 0, _scratch(threads * scratch_bytes), scratch_bytes, *arguments)
        run = _Launch(self.compile(), block, threads)
        run()
        if record := recorder():
            record(run)
