"""Fills in the results of PyTorch's and vLLM's compiled operators, whose launches the driver only counts.

Each operator first runs for real, with its checks of devices, types and strides, and its allocations. If it has
launched anything, small tensors then get the CPU's result. Large ones get zeros, or what `values` supplies.
"""

import atexit
import functools
import time

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from tests.simulated_gpu.device import cuda_only, launches, values
from tests.simulated_gpu.device.launches import clear, is_clear, launch, on_host, tensors_in

aten = torch.ops.aten
Key = torch._C.DispatchKey
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten._grouped_mm}
_MOST_MULTIPLICATIONS = 4 * launches.MOST_VALUES
# What these make of zeros is zeros, which take neither time nor memory. Most of loading a model is this.
_KEEP_ZEROS = {aten._to_copy, aten.clone, aten.cat, aten.index, aten.mul, aten.__lshift__}
_FEW_VALUES = 1 << 16
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@functools.cache
def _is_composite(operator):
    """Whether it only calls other operators."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    known = torch._C._dispatch_has_kernel(operator.name())
    return known and has(Key.CompositeImplicitAutograd) and not has(Key.CUDA)


def _reads_values(operator, args, kwargs):
    """Whether the host must know values to go on, as for the length of `nonzero`'s result."""
    if operator.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not _READS_VALUES.isdisjoint(operator.tags) and not kwargs.get("output_size")


def _for_host(argument):
    if isinstance(argument, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def _computed(operator, args, kwargs):
    args, kwargs = tree_map(_for_host, (args, kwargs))
    return cuda_only.ON_HOST.get(operator, operator)(*args, **kwargs)


def _stays_zero(operator, args, result):
    if operator.overloadpacket is aten.copy_:
        return result.numel() > _FEW_VALUES and is_clear(args[1]) and is_clear(result)
    if operator.overloadpacket is aten.index_put_:
        return result.numel() > _FEW_VALUES and is_clear(args[2]) and is_clear(result)
    keeps = operator.overloadpacket in _KEEP_ZEROS and not operator._schema.is_mutable
    if keeps and result.numel() > _FEW_VALUES and all(map(is_clear, tensors_in(args[0]))):
        clear(result)
        return True
    return False


def _compute(operator, args, kwargs, result):
    if _stays_zero(operator, args, result):
        return
    computed = _computed(operator, args, kwargs)
    if not operator._schema.is_mutable:
        pairs = zip(result, computed, strict=False) if isinstance(result, tuple | list) else [(result, computed)]
        for target, value in pairs:
            if value is not None and target is not None:
                target.copy_(value)


def _is_small(operator, tensors):
    if operator.overloadpacket in _PRODUCTS:
        work = tensors[-1].numel() * max(min(matrix.shape[-2:], default=1) for matrix in tensors[:-1])
        if work > _MOST_MULTIPLICATIONS:
            return False
    elif operator.overloadpacket in cuda_only.ATTENTION:
        return tensors[0].numel() * tensors[0].shape[-2] <= _MOST_MULTIPLICATIONS
    return all(tensor.numel() <= launches.MOST_VALUES for tensor in tensors)


def _stand_in(operator, args, kwargs, result):
    packet = operator.overloadpacket
    if packet in _PRODUCTS:
        values.meet_product(operator, args)
    if values.supply(operator, args, result):
        return
    if _is_small(operator, tensors_in(args, kwargs, result)):
        launch(_compute, operator, args, kwargs, result)
    elif packet in _PRODUCTS and result.numel() <= launches.MOST_VALUES:
        launch(values.fill_with_noise, result)
    elif not operator._schema.is_mutable:
        for tensor in tensors_in(result):
            launch(clear, tensor)


class Device(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or every process would import the compiler

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace != "aten" or _is_composite(operator):
            return self._look_inside(operator, args, kwargs)
        if not _READS_VALUES.isdisjoint(operator.tags) and args[0].is_cuda and _reads_values(operator, args, kwargs):
            return self._read(operator, args, kwargs)
        before = launches.count.value
        result = operator(*args, **kwargs)
        if launches.count.value != before and any(tensor.is_cuda for tensor in tensors_in(args, result)):
            _stand_in(operator, args, kwargs, result)
        elif operator.overloadpacket in _UNINITIALIZED and result.is_cuda and not isinstance(result, FakeTensor):
            launch(clear, result)  # for the kernels that will not fill it
        return result

    def _look_inside(self, operator, args, kwargs):
        tensors = tensors_in(args, kwargs)
        devices = {tensor.device.type for tensor in tensors}
        if not tensors or "meta" in devices or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        with self:
            keys = torch._C.DispatchKeySet(Key.CUDA if "cuda" in devices else Key.CPU)
            result = operator.redispatch(keys, *args, **kwargs)
        values.supply(operator, args, result)
        if isinstance(result, list):  # C++ may leave a tensor of a list undefined, and Python may not
            return [torch.empty(0) if tensor is None else tensor for tensor in result]
        return result

    def _read(self, operator, args, kwargs):
        torch.cuda.current_stream().synchronize()
        device = args[0].device
        result = _computed(operator, *tree_map_only(torch.Tensor, on_host, (args, kwargs)))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.contiguous().to(device), result)


def install(_torch):
    launches.record_graphs()
    Device().__enter__()
    atexit.register(time.sleep, 1)  # autograd's thread aborts the process if it lets go of the mode as Python ends
