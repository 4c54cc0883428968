"""Records a function's kernel launches and PyTorch operations, and repeats them without the Python in between.

It is to a CPU what a CUDA graph is to a GPU, and has the same rule: a replay makes the same calls on the same memory,
which may hold other values by then. A function that reads a tensor's values in Python cannot be replayed. Nor does a
graph notice that a module has been given another tensor in place of one that it had.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from postrain.cpu_kernels import launch

# The names of PyTorch's functions that a replay can leave out. `__get__` reads a property, such as `shape`.
_QUERIES = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_VIEWS = {"__getitem__", "as_strided", "chunk", "flatten", "reshape", "split", "squeeze", "unsqueeze", "view"}
_CONVERSIONS = {"contiguous", "float", "long", "to"}
_WITH_OUT = {"add", "index_select", "mul"}  # which can write their result in place, where others need a copy
_ALL_ROWS = 1 << 31


def assumed(tensor: Tensor) -> Any:
    """Returns `tensor.tolist()` for a setting that the function does not write. A graph holds while that is so."""
    return recorder.assume(tensor) if isinstance(recorder := launch.recorder(), _Recorder) else tensor.tolist()


def wanted_rows() -> Tensor | None:
    """Returns the `wanted_rows` of the graph that is being recorded, if any, for a kernel that can skip the others."""
    return recorder.graph.wanted_rows if isinstance(recorder := launch.recorder(), _Recorder) else None


def _tensors_in(result: Any) -> Sequence[Tensor] | None:
    """Returns the tensors that a result consists of, or None if it has other values."""
    if result is None:
        return ()
    parts = result if isinstance(result, tuple | list) else (result,)
    return parts if parts and all(isinstance(part, Tensor) for part in parts) else None


def _is_view(name: str, result: Any, source: Any) -> bool:
    """Says whether a call has returned its first argument's memory, as it is."""
    if name not in _VIEWS and name not in _CONVERSIONS:
        return False
    first = result if isinstance(result, Tensor) else result[0]
    return first.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _has_tensor(arguments: Any) -> bool:
    if isinstance(arguments, slice):
        arguments = arguments.start, arguments.stop, arguments.step
    return any(map(_has_tensor, arguments)) if isinstance(arguments, tuple | list) else isinstance(arguments, Tensor)


def _repeat(call: Callable[[], Any], outs: Sequence[Tensor]) -> None:
    result = call()
    for out, value in zip(outs, (result,) if isinstance(result, Tensor) else result, strict=True):
        if out.shape != value.shape:
            raise RuntimeError(f"A replay gave {tuple(value.shape)} values where {tuple(out.shape)} were recorded.")
        out.copy_(value)


class Graph:
    """One run of a function. Its `result` and all its temporaries stay where they are, and a replay overwrites them.

    It is used like this:

        graph = Graph.record(partial(model, x))
        x.copy_(other)
        if graph.is_valid():
            graph.replay()
    """

    def __init__(self) -> None:
        self.result: Any = None
        self.obstacle: str | None = None  # the name of a call that gave Python a tensor's values
        self.wanted_rows = torch.tensor([_ALL_ROWS])  # how many of the first rows a replay has to get right
        self.calls: list[Callable[[], Any]] = []
        self.kernel_tensors: dict[int, Tensor] = {}  # by their ids
        self.addresses: list[int] = []  # which those had when they were recorded
        self.assumptions: list[tuple[Tensor, Any]] = []

    @staticmethod
    def record(function: Callable[[], Any]) -> "Graph":
        """Runs the function, and returns its graph."""
        graph = Graph()
        with _Recorder(graph) as recorder, launch.recording(recorder):
            graph.result = function()
        graph.addresses = graph._current_addresses()
        return graph

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.kernel_tensors.values()))

    def is_valid(self) -> bool:
        """Says whether it can be replayed: no obstacle, no kernel's tensor has moved, and the assumptions hold."""
        unchanged = all(tensor.tolist() == values for tensor, values in self.assumptions)
        return not self.obstacle and unchanged and self._current_addresses() == self.addresses

    def replay(self, rows: int = _ALL_ROWS) -> None:
        """Repeats the calls. If the function treats each row by itself, `rows` lets it skip work for all later ones."""
        self.wanted_rows[0] = rows
        for call in self.calls:
            call()


class _Recorder(TorchFunctionMode):
    """Fills a graph. A PyTorch operation is recorded as a whole, so one that is written in Python may do anything."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def __call__(self, repeat_launch: Callable[[], None]) -> None:
        self.graph.calls.append(repeat_launch)

    def assume(self, tensor: Tensor) -> Any:
        obstacle = self.graph.obstacle
        values = tensor.tolist()
        self.graph.obstacle = obstacle  # this read is none, since `is_valid` repeats it
        self.graph.assumptions.append((tensor, values))
        return values

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        if name in _QUERIES or name in _ALLOCATIONS:
            return function(*args, **(kwargs or {}))
        if name == "data_ptr":
            self.graph.kernel_tensors[id(args[0])] = args[0]
            return function(*args)
        call = partial(function, *args, **(kwargs or {}))
        with launch.recording(None):
            result = call()
        outs = _tensors_in(result)
        if outs is None:
            self.graph.obstacle = name
        elif args and _is_view(name, result, args[0]):
            if name in _VIEWS and _has_tensor([args[1:], [*(kwargs or {}).values()]]):  # as a bound or a size
                self.graph.obstacle = name
        elif name in _WITH_OUT and not kwargs:
            self.graph.calls.append(partial(getattr(torch, name), *args, out=result))
        else:
            self.graph.calls.append(partial(_repeat, call, outs) if outs else call)
        return result
