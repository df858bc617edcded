"""A small language for SIMD loops, which Numba cannot be relied on to vectorise by itself.

A function marked `@vector_code` runs once, at compile time, with placeholders for its arguments.
Each operation on an `Int`, a `FloatVector` or a `Pointer` emits portable LLVM instructions. So
Python's own loops, lists and calls are unrolled and cost nothing, while `loop`, `when` and `switch`
emit the control flow that happens at run time. A lane is one element of a vector.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feeder._jit.compiler import CPU_FEATURES

_FEATURES = CPU_FEATURES.split(",")
# The number of floats in a SIMD register. Any number gives correct results on any processor.
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4

INT16, FLOAT32 = ir.IntType(16), ir.FloatType()
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(FLOAT32, LANES)
_INT_VECTOR = ir.VectorType(_I32, LANES)
_FUSE = ("contract",)  # This flag allows fused multiply-adds, and no other change of rounding.


def vector_code(function: Callable[..., FloatVector | None]) -> Callable[..., Any]:
    """Mark a function that is written in this language, so that native code can call it.

    An array argument arrives as a `Pointer`, an integer or bool as an `Int`, and a float in every
    lane of a `FloatVector`. If the function returns a vector, the caller gets its first lane.
    """
    returns = types.void if function.__annotations__["return"] is None else types.float32

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def wrap(kind: Any, value: Any) -> Pointer | FloatVector | Int:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                return Pointer(builder, data, context.get_data_type(kind.dtype))
            if isinstance(kind, types.Float):
                scalar = context.cast(builder, value, kind, types.float32)
                return FloatVector(builder, _broadcast(builder, scalar))
            return Int(builder, context.cast(builder, value, kind, types.int64))

        arguments = cgutils.unpack_tuple(builder, values[0])
        result = function(*map(wrap, signature.args[0], arguments))
        return context.get_dummy_value() if result is None else _first_lane(result)

    def typer(context: Any, *kinds: Any) -> Any:
        return returns(types.StarArgTuple.from_types(kinds)), generate

    typer.__name__ = function.__name__
    return cast(Callable[..., None], intrinsic(typer))


class Int:
    """A compile-time placeholder for an int64 in a SIMD kernel; its operators emit LLVM IR.

    Comparisons give 0 or 1.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.add(self.value, _int(other)))

    def __sub__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.sub(self.value, _int(other)))

    def __mul__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.mul(self.value, _int(other)))

    def __floordiv__(self, other: Int | int) -> Int:
        """Neither operand may be negative."""
        return Int(self.builder, self.builder.udiv(self.value, _int(other)))

    def __lt__(self, other: Int | int) -> Int:
        less = self.builder.icmp_signed("<", self.value, _int(other))
        return Int(self.builder, self.builder.zext(less, _I64))

    def __gt__(self, other: Int | int) -> Int:
        return Int(self.builder, _int(other)) < self

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until run time: use `when` or `switch`")


class FloatVector:
    """A compile-time placeholder for a float32 SIMD register; its operators emit LLVM IR."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: FloatVector | float) -> FloatVector:
        return self._new(self.builder.fadd(self.value, _vector(other), flags=_FUSE))

    def __sub__(self, other: FloatVector | float) -> FloatVector:
        return self._new(self.builder.fsub(self.value, _vector(other), flags=_FUSE))

    def __mul__(self, other: FloatVector | float) -> FloatVector:
        return self._new(self.builder.fmul(self.value, _vector(other), flags=_FUSE))

    def __truediv__(self, other: FloatVector) -> FloatVector:
        return self._new(self.builder.fdiv(self.value, other.value))

    def __neg__(self) -> FloatVector:
        return self._new(self.builder.fsub(_vector(-0.0), self.value, flags=_FUSE))

    def sqrt(self) -> FloatVector:
        return self._new(_call(self.builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, self.value))

    def reduce(self, combine: Callable[[FloatVector, FloatVector], FloatVector]) -> FloatVector:
        """Combine all lanes, as for a sum. Every lane gets the result."""
        result = self
        for distance in (2**n for n in range(LANES.bit_length() - 1)):
            swapped = result.shuffle(result, [lane ^ distance for lane in range(LANES)])
            result = combine(result, swapped)
        return result

    def at_least(self, limit: FloatVector) -> FloatVector:
        """Return the greater value in each lane. NaN stays NaN."""
        below = self.builder.fcmp_ordered("<", self.value, limit.value)
        return self._new(self.builder.select(below, limit.value, self.value))

    def at_most(self, limit: FloatVector) -> FloatVector:
        """Return the smaller value in each lane. NaN stays NaN."""
        above = self.builder.fcmp_ordered(">", self.value, limit.value)
        return self._new(self.builder.select(above, limit.value, self.value))

    def replace_zeros(self, other: FloatVector) -> FloatVector:
        is_zero = self.builder.fcmp_ordered("==", self.value, _vector(0.0))
        return self._new(self.builder.select(is_zero, other.value, self.value))

    def shuffle(self, other: FloatVector, lanes: Sequence[int]) -> FloatVector:
        """Pick lanes from this vector followed by `other`."""
        picks = ir.Constant(_INT_VECTOR, list(lanes))
        return self._new(self.builder.shuffle_vector(self.value, other.value, picks))

    def split_exponent(self) -> tuple[FloatVector, FloatVector]:
        """Return (m, e), where this positive value is m * 2**e and m lies between √½ and √2."""
        builder = self.builder
        sqrt_half, mantissa_bits = (_INT_VECTOR([n] * LANES) for n in (0x3F3504F3, 23))
        bits = builder.bitcast(self.value, _INT_VECTOR)
        exponent = builder.ashr(builder.sub(bits, sqrt_half), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), _VECTOR)
        return self._new(mantissa), self._new(builder.sitofp(exponent, _VECTOR))

    def _new(self, value: Any) -> FloatVector:
        return FloatVector(self.builder, value)


class IntVector:
    """A compile-time placeholder for an int32 SIMD register. Its arithmetic wraps around."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: IntVector) -> IntVector:
        return IntVector(self.builder, self.builder.add(self.value, other.value))

    def __mul__(self, other: IntVector) -> IntVector:
        return IntVector(self.builder, self.builder.mul(self.value, other.value))

    def __rshift__(self, other: IntVector) -> IntVector:
        return IntVector(self.builder, self.builder.ashr(self.value, other.value))

    def zero_where_less(self, number: Int, limits: IntVector) -> IntVector:
        """Put zero in each lane where `number` is less than that lane of `limits`."""
        builder = self.builder
        numbers = _broadcast(builder, builder.trunc(number.value, _I32))
        is_less = builder.icmp_signed("<", numbers, limits.value)
        return IntVector(builder, builder.select(is_less, _INT_VECTOR(None), self.value))


class VectorVariable:
    """A SIMD value that a generated loop can reassign, such as a running sum.

    It starts at zero.
    """

    def __init__(self, argument: Pointer) -> None:
        """`argument` is any array of the calling function. It tells where the code is emitted."""
        self._builder = argument.builder
        self._slot = cgutils.alloca_once_value(self._builder, _vector(0.0))

    def get(self) -> FloatVector:
        return FloatVector(self._builder, self._builder.load(self._slot))

    def set(self, vector: FloatVector) -> None:
        self._builder.store(vector.value, self._slot)


class Pointer:
    """A compile-time placeholder for an array pointer in a SIMD kernel; it emits LLVM IR.

    `pointer + n` points `n` elements further. The array may have any alignment, unless a method
    says otherwise.
    """

    def __init__(self, builder: Any, pointer: Any, element: Any) -> None:
        self.builder, self.pointer, self.element = builder, pointer, element

    def __add__(self, offset: Int | int) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.pointer, [_int(offset)]), self.element)

    def cast(self, element: Any) -> Pointer:
        """Return a pointer to the same memory, with elements of another type."""
        return Pointer(self.builder, self._as(element), element)

    def load_int(self, index: Int | int) -> Int:
        """Load one int64 element."""
        return Int(self.builder, (self + index)._read(_I64))

    def broadcast(self, index: Int | int = 0) -> FloatVector:
        """Load one element into every lane, as float32."""
        return self._to_float(_broadcast(self.builder, (self + index)._read(self.element)))

    def load(self) -> FloatVector:
        """Load `LANES` elements, as float32."""
        return self._to_float(self._read(ir.VectorType(self.element, LANES)))

    def load_float16(self) -> FloatVector:
        """Load float16 values using bit operations, since some processors cannot convert them."""
        builder = self.builder

        def full(number: int) -> Any:
            return _INT_VECTOR([number] * LANES)

        bits = builder.sext(self._read(ir.VectorType(INT16, LANES)), _INT_VECTOR)
        size = builder.shl(builder.and_(bits, full(0x7FFF)), full(13))
        scaled = builder.fmul(builder.bitcast(size, _VECTOR), _vector(2.0**112))
        is_finite = builder.icmp_signed("<", size, full(0x7C00 << 13))
        finite, infinite = builder.bitcast(scaled, _INT_VECTOR), builder.or_(size, full(0x7F800000))
        sign = builder.and_(bits, full(-(2**31)))
        value = builder.or_(builder.select(is_finite, finite, infinite), sign)
        return FloatVector(builder, builder.bitcast(value, _VECTOR))

    def load_packed(self, size: int, is_float: bool, is_big_endian: bool) -> FloatVector:
        """Load `LANES` numbers of `size` bytes each, as float32.

        An integer is shifted to the top of 32 bits, or of 64 if it has that many. One of a single
        byte is unsigned, with zero at 128.
        """
        builder, width = self.builder, max(size, 4)
        data = self._read(ir.VectorType(ir.IntType(8), LANES * size))
        if size == 1:
            data = builder.xor(data, data.type([-128] * LANES))
        order = range(size)[::-1] if is_big_endian else range(size)
        zeros = [LANES * size] * (width - size)
        picks = [n for lane in range(LANES) for n in (*zeros, *(lane * size + i for i in order))]
        data = builder.shuffle_vector(data, data.type(None), ir.VectorType(_I32, len(picks))(picks))
        if not is_float:
            integers = builder.bitcast(data, ir.VectorType(ir.IntType(8 * width), LANES))
            return FloatVector(builder, builder.sitofp(integers, _VECTOR))
        if size == 4:
            return FloatVector(builder, builder.bitcast(data, _VECTOR))
        doubles = builder.bitcast(data, ir.VectorType(ir.DoubleType(), LANES))
        return FloatVector(builder, builder.fptrunc(doubles, _VECTOR))

    def store(self, vector: FloatVector) -> None:
        self.builder.store(vector.value, self._as(_VECTOR), align=1)

    def store_one(self, vector: FloatVector) -> None:
        """Store the first lane."""
        self.builder.store(_first_lane(vector), self.pointer, align=1)

    def load_first(self, count: Int) -> FloatVector:
        """Load `count` lanes at most, and zeros for the rest, whose memory is not touched."""
        name = f"llvm.masked.load.v{LANES}f32.p0v{LANES}f32"
        arguments = self._as(_VECTOR), _I32(1), _mask(count), _vector(0.0)
        return FloatVector(self.builder, _call(self.builder, name, _VECTOR, *arguments))

    def store_first(self, count: Int, vector: FloatVector) -> None:
        """Store `count` lanes at most."""
        name = f"llvm.masked.store.v{LANES}f32.p0v{LANES}f32"
        arguments = vector.value, self._as(_VECTOR), _I32(1), _mask(count)
        for partial in switch(count < LANES, (False, True)):
            if partial:  # Masked stores are slow on many processors.
                _call(self.builder, name, ir.VoidType(), *arguments)
            else:
                self.store(vector)

    def load_ints(self) -> IntVector:
        """Load `LANES` elements of an aligned int32 array."""
        return IntVector(self.builder, self.builder.load(self._as(_INT_VECTOR), align=4))

    def store_ints(self, vector: IntVector) -> None:
        """Store `LANES` elements of an aligned int32 array."""
        self.builder.store(vector.value, self._as(_INT_VECTOR), align=4)

    def prefetch(self) -> None:
        """Start to fetch this cache line. The address need not be valid."""
        for_reading, to_level_2, as_data = _I32(0), _I32(2), _I32(1)
        arguments = self._as(ir.IntType(8)), for_reading, to_level_2, as_data
        _call(self.builder, "llvm.prefetch.p0i8", ir.VoidType(), *arguments)

    def _to_float(self, value: Any) -> FloatVector:
        is_float = self.element == FLOAT32
        return FloatVector(self.builder, value if is_float else self.builder.sitofp(value, _VECTOR))

    def _read(self, kind: Any) -> Any:
        return self.builder.load(self._as(kind), align=1)

    def _as(self, kind: Any) -> Any:
        return self.builder.bitcast(self.pointer, kind.as_pointer())


def loop(start: Int | int, stop: Int, step: Int | int = 1) -> Iterator[Int]:
    """Emit a run-time `for` loop with a positive step. The body must not `break` or `return`."""
    with cgutils.for_range_slice(stop.builder, _int(start), stop.value, _int(step)) as (index, _):
        yield Int(stop.builder, index)


@contextmanager
def when(condition: Int) -> Iterator[None]:
    """Emit a run-time `if`. The condition must be the result of a comparison."""
    for _ in switch(condition, [True]):
        yield


def switch(value: Int, cases: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each case, as a Python constant. The one equal to `value` runs."""
    builder = value.builder
    end = builder.append_basic_block()
    jump = builder.switch(value.value, end)
    for case in cases:
        block = builder.append_basic_block()
        jump.add_case(_int(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


def _int(number: Int | int) -> Any:
    return number.value if isinstance(number, Int) else _I64(int(number))


def _vector(number: FloatVector | float) -> Any:
    return number.value if isinstance(number, FloatVector) else _VECTOR([float(number)] * LANES)


def _first_lane(vector: FloatVector) -> Any:
    return vector.builder.extract_element(vector.value, _I32(0))


def _broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, _INT_VECTOR([0] * LANES))


def _mask(count: Int) -> Any:
    """Return a mask that is true in the first `count` lanes."""
    builder = count.builder
    few = builder.icmp_signed("<", count.value, _I64(LANES))
    lanes = builder.trunc(builder.select(few, count.value, _I64(LANES)), _I32)
    return builder.icmp_signed("<", _INT_VECTOR(list(range(LANES))), _broadcast(builder, lanes))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
