"""Vector instructions for the kernels' inner loops, which LLVM would not find by itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8  # float32 values in a vector
VECTOR = 4 * LANES  # its bytes
# Whether one instruction multiplies a pair of bfloat16 values in each lane. Beside AMX, it is no faster than float32.
PAIRS = "+avx512bf16" in _FEATURES and "+amx-bf16" not in _FEATURES
CACHE_LINE = 64

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
INTS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(ir.FloatType(), LANES)


def repeated(kind: Any, *values: int) -> Any:
    """Returns a constant vector that repeats `values`."""
    return kind(list(values) * (kind.count // len(values)))


def as_value(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value


class Builder:
    """llvmlite's builder, with operations on vectors and addresses."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def invoke(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def at(self, start: Any, index: Any, stride: Any = 1) -> Any:
        """Returns `start + index * stride`, of an integer or a pointer."""
        offset = self.mul(as_value(index), as_value(stride))
        return self.add(start, offset) if start.type == I64 else self.gep(start, [offset])

    def pointer(self, address: Any, kind: Any = I8) -> Any:
        """Returns an address as a pointer. Before a loop, that lets LLVM use one register for all offsets from it."""
        return (self.inttoptr if address.type == I64 else self.bitcast)(address, kind.as_pointer())

    def below(self, left: Any, right: Any) -> Any:
        return self.icmp_signed("<", as_value(left), as_value(right))

    def get(self, kind: Any, address: Any, count: Any = None) -> Any:
        """Loads a value. With `count` it reads no more lanes of a vector than that, and the others are 0."""
        pointer = self.pointer(address, kind)
        if count is None:
            return self.load(pointer, align=1)
        name = f"llvm.masked.load.v{kind.count}{kind.element}.p0"
        return self.invoke(name, kind, pointer, I32(1), self._mask(count, kind.count), kind(None))

    def put(self, value: Any, address: Any, count: Any = None) -> None:
        """Stores a value, or up to `count` lanes of a vector of integers."""
        kind = value.type
        pointer = self.pointer(address, kind)
        if count is None:
            self.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{kind.count}{kind.element}.p0"
            self.invoke(name, ir.VoidType(), value, pointer, I32(1), self._mask(count, kind.count))

    def _mask(self, count: Any, lanes: int) -> Any:
        numbers = ir.VectorType(I16, lanes)(list(range(lanes)))
        return self.icmp_signed("<", numbers, self.splat(self.trunc(count, I16), lanes))

    def prefetch(self, address: Any) -> None:
        """Asks for a line in the second-level cache. The address need not be valid."""
        self.invoke("llvm.prefetch.p0", ir.VoidType(), self.pointer(address), I32(0), I32(2), I32(1))

    def pick(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        """Returns these lanes of two vectors that lie end to end."""
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        first = self.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
        return self.pick(first, first, [0] * lanes)

    def add_product(self, left: Any, right: Any, total: Any, pairs: bool) -> Any:
        """Returns `total + left * right`. With `pairs`, each lane of the factors holds two bfloat16 values."""
        if not pairs:
            return self.invoke(f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, total)
        instruction = ir.FunctionType(FLOATS, [FLOATS] * 3)  # LLVM's intrinsic would spill its sums to the stack
        return self.asm(instruction, "vdpbf16ps $2, $1, $0", "=v,v,v,0", [left, right, total], False)

    def in_register(self, constant: Any) -> Any:
        """Returns a constant vector in a way that keeps LLVM from loading it again in each turn of a loop."""
        return self.asm(ir.FunctionType(constant.type, [constant.type]), "", "=v,0", [constant], True)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """Repeats the block's code, and yields the index."""
        with cgutils.for_range(self, count) as loop:
            yield loop.index

    def cases(self, selector: Any, values: Sequence[int]) -> Iterator[int]:
        """Yields each of `values`. The code that is built for it runs if `selector` has that value."""
        end = self.append_basic_block()
        switch = self.switch(self.zext(selector, I64), end)
        for value in values:
            switch.add_case(I64(value), block := self.append_basic_block())
            self.position_at_end(block)
            yield value
            self.branch(end)
        self.position_at_end(end)

    def variable(self, value: Any) -> Any:
        """Returns a place for `load` and `store`, which LLVM keeps in a register."""
        return cgutils.alloca_once_value(self, value)


def inlined(emit: Callable[..., Any]) -> Any:
    """Makes `emit(builder, *arguments)` a function that compiled code can call.

    The arguments are integers, or named tuples of integers. The result is an integer.
    """

    @intrinsic
    def function(_typing: Any, *given: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            def converted(value: Any, kind: Any) -> Any:
                if isinstance(kind, types.BaseNamedTuple):
                    return kind.instance_class(*cgutils.unpack_tuple(builder, value))
                return context.cast(builder, value, kind, types.intp)

            values = map(converted, cgutils.unpack_tuple(builder, arguments[0]), given)
            return emit(Builder(builder), *values) or I64(0)

        return types.intp(types.StarArgTuple.from_types(given)), generate

    return function


@inlined
def prefetch(b: Builder, address: Any) -> None:
    b.prefetch(address)


def transposed(b: Builder, vectors: Sequence[Any]) -> list[Any]:
    """Returns the transpose of `LANES` vectors of 32-bit words."""
    vectors = list(vectors)
    distance = 1
    while distance < LANES:  # swaps the off-diagonal blocks of ever larger squares
        low = [LANES + lane - distance if lane & distance else lane for lane in range(LANES)]
        high = [lane + distance for lane in low]
        for row in (row for row in range(LANES) if not row & distance):
            pair = vectors[row], vectors[row + distance]
            vectors[row] = b.pick(*pair, low)
            vectors[row + distance] = b.pick(*pair, high)
        distance *= 2
    return vectors


@inlined
def transpose_square(b: Builder, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
    """Does that from one place in memory to another."""
    vectors = [b.get(INTS, b.at(source, row, source_stride)) for row in range(LANES)]
    for row, vector in enumerate(transposed(b, vectors)):
        b.put(vector, b.at(target, row, target_stride))
