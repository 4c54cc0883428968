"""Arithmetic on rows of float32 values in scratch memory, in plain loops that LLVM vectorizes."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from postrain.cpu_kernels.launch import compiled, compiled_sum
from postrain.cpu_kernels.vectors import I32, Builder

F32 = np.float32
_LOG2_E = F32(1 / math.log(2))
_LN2_HIGH = F32(355 / 512)  # whose small multiples are exact
_LN2_LOW = F32(math.log(2) - 355 / 512)
_ROUNDER = F32(3 * 2**22)  # a sum with it has a whole number in its lowest bits
_LOWEST_EXPONENT = F32(-60)  # below it a power is 0, as products with it could be subnormal, which is slow
_HIGHEST_EXPONENT = F32(87)


def _pointer_to(kind: Any) -> Any:
    @intrinsic
    def pointer(_typing: Any, _address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.intp), generate

    return pointer


floats = _pointer_to(types.float32)
doubles = _pointer_to(types.float64)
longs = _pointer_to(types.int64)
words = _pointer_to(types.uint32)
halves = _pointer_to(types.uint16)
octets = _pointer_to(types.uint8)


@intrinsic
def _maximum(_typing: Any, _first: Any, _second: Any) -> Any:
    """LLVM vectorizes this, but not `max`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return Builder(builder).invoke("llvm.maximum.f32", arguments[0].type, *arguments)

    return types.float32(types.float32, types.float32), generate


@intrinsic
def _power_of_two(_typing: Any, _shifted: Any) -> Any:
    """Returns 2 to the `n`, given `n + _ROUNDER`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        exponent = builder.add(builder.bitcast(arguments[0], I32), I32(127))
        return builder.bitcast(builder.shl(exponent, I32(23)), arguments[0].type)

    return types.float32(types.float32), generate


@compiled
def exp(x: Any) -> Any:
    """Returns e to the `x`, as a power of 2 times Taylor's series of the rest. It is within float32's last two bits."""
    limited = _HIGHEST_EXPONENT if x > _HIGHEST_EXPONENT else x
    shifted = F32(limited * _LOG2_E + _ROUNDER)
    twos = shifted - _ROUNDER
    rest = limited - twos * _LN2_HIGH - twos * _LN2_LOW
    series = F32(1 / 720) + rest * F32(1 / 5040)
    series = F32(1 / 6) + rest * (F32(1 / 24) + rest * (F32(1 / 120) + rest * series))
    series = F32(1) + rest * (F32(1) + rest * (F32(1 / 2) + rest * series))
    return F32(0) if x < _LOWEST_EXPONENT else series * _power_of_two(shifted)


@compiled_sum
def total(row: int, count: int) -> Any:
    values = floats(row)
    result = F32(0)
    for i in range(count):
        result += values[i]
    return result


@compiled_sum
def dot(first: int, second: int, count: int) -> Any:
    left = floats(first)
    right = floats(second)
    result = F32(0)
    for i in range(count):
        result += left[i] * right[i]
    return result


@compiled
def scale_row(row: int, count: int, factor: Any) -> None:
    values = floats(row)
    for i in range(count):
        values[i] *= factor


@compiled
def zero_row(row: int, count: int) -> None:
    values = floats(row)
    for i in range(count):
        values[i] = 0


@compiled
def maximum(row: int, count: int) -> Any:
    values = floats(row)
    largest = values[0]
    for i in range(count):
        largest = _maximum(largest, values[i])
    return largest


@compiled
def softmax(row: int, count: int, scale: Any) -> None:
    """Replaces a row by the softmax of its values times a positive `scale`."""
    values = floats(row)
    largest = maximum(row, count)
    for i in range(count):
        values[i] = exp((values[i] - largest) * scale)
    scale_row(row, count, F32(1) / total(row, count))
