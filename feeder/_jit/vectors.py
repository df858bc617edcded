"""A small language for vector loops, which Numba's own compiler cannot be relied on to find.

A function marked `@vector_code` runs once, at compile time, on stand-ins for its arguments. Each
operation on an `Int`, a `Vector` or an `Array` emits one portable LLVM instruction. So Python's
own loops, lists and calls unroll and cost nothing, while `loop`, `when` and `switch` emit the
control flow that happens at run time.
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

# One register's worth of floats. Any width is correct on any processor.
_FEATURES = CPU_FEATURES.split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4

INT16, FLOAT32 = ir.IntType(16), ir.FloatType()
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(FLOAT32, LANES)
_INT_VECTOR = ir.VectorType(_I32, LANES)
_FUSE = ("contract",)  # allows fused multiply-adds, and no other change of rounding


def vector_code(function: Callable[..., Vector | None]) -> Callable[..., Any]:
    """Let native code call `function`.

    A float argument arrives in every lane of a `Vector`, and a `Vector` returns as its first lane.
    """
    returns = types.void if function.__annotations__["return"] is None else types.float32

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def stand_in(kind: Any, value: Any) -> Pointer | Vector | Int:
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
                return Pointer(builder, data, context.get_data_type(kind.dtype))
            if isinstance(kind, types.Float):
                scalar = context.cast(builder, value, kind, types.float32)
                return Vector(builder, _spread(builder, scalar))
            return Int(builder, context.cast(builder, value, kind, types.int64))

        arguments = cgutils.unpack_tuple(builder, values[0])
        result = function(*map(stand_in, signature.args[0], arguments))
        return context.get_dummy_value() if result is None else _first_lane(result)

    def typer(context: Any, *kinds: Any) -> Any:
        return returns(types.StarArgTuple.from_types(kinds)), generate

    typer.__name__ = function.__name__
    return cast(Callable[..., None], intrinsic(typer))


class Int:
    """A 64-bit integer. Comparisons give 0 or 1."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.add(self.value, _int(other)))

    def __sub__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.sub(self.value, _int(other)))

    def __mul__(self, other: Int | int) -> Int:
        return Int(self.builder, self.builder.mul(self.value, _int(other)))

    def __floordiv__(self, other: Int | int) -> Int:
        """For operands that are not negative."""
        return Int(self.builder, self.builder.udiv(self.value, _int(other)))

    def __lt__(self, other: Int | int) -> Int:
        less = self.builder.icmp_signed("<", self.value, _int(other))
        return Int(self.builder, self.builder.zext(less, _I64))

    def __gt__(self, other: Int | int) -> Int:
        return Int(self.builder, _int(other)) < self

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until run time: use `when` or `switch`")


class Vector:
    """`LANES` float32 values."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Vector | float) -> Vector:
        return self._new(self.builder.fadd(self.value, _vector(other), flags=_FUSE))

    def __sub__(self, other: Vector | float) -> Vector:
        return self._new(self.builder.fsub(self.value, _vector(other), flags=_FUSE))

    def __mul__(self, other: Vector | float) -> Vector:
        return self._new(self.builder.fmul(self.value, _vector(other), flags=_FUSE))

    def __truediv__(self, other: Vector) -> Vector:
        return self._new(self.builder.fdiv(self.value, other.value))

    def __neg__(self) -> Vector:
        return self._new(self.builder.fsub(_vector(-0.0), self.value, flags=_FUSE))

    def sqrt(self) -> Vector:
        return self._new(_call(self.builder, f"llvm.sqrt.v{LANES}f32", _VECTOR, self.value))

    def at_least(self, limit: Vector) -> Vector:
        """The greater of the two. NaN stays NaN."""
        below = self.builder.fcmp_ordered("<", self.value, limit.value)
        return self._new(self.builder.select(below, limit.value, self.value))

    def at_most(self, limit: Vector) -> Vector:
        """The lesser of the two. NaN stays NaN."""
        above = self.builder.fcmp_ordered(">", self.value, limit.value)
        return self._new(self.builder.select(above, limit.value, self.value))

    def or_if_zero(self, other: Vector) -> Vector:
        is_zero = self.builder.fcmp_ordered("==", self.value, _vector(0.0))
        return self._new(self.builder.select(is_zero, other.value, self.value))

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """Pick lanes from this vector followed by `other`."""
        picks = ir.Constant(_INT_VECTOR, list(lanes))
        return self._new(self.builder.shuffle_vector(self.value, other.value, picks))

    def split_exponent(self) -> tuple[Vector, Vector]:
        """(m, e), where this positive value is m * 2**e and m lies between √½ and √2."""
        builder = self.builder
        sqrt_half, mantissa_bits = (_INT_VECTOR([n] * LANES) for n in (0x3F3504F3, 23))
        bits = builder.bitcast(self.value, _INT_VECTOR)
        exponent = builder.ashr(builder.sub(bits, sqrt_half), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), _VECTOR)
        return self._new(mantissa), self._new(builder.sitofp(exponent, _VECTOR))

    def _new(self, value: Any) -> Vector:
        return Vector(self.builder, value)


class Variable:
    """A vector that changes from one turn of a `loop` to the next. It starts at zero."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._slot = cgutils.alloca_once_value(builder, _vector(0.0))

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._slot)


class Pointer:
    """A pointer into a contiguous array of any alignment. `array + n` is `n` elements further."""

    def __init__(self, builder: Any, pointer: Any, element: Any) -> None:
        self.builder, self.pointer, self.element = builder, pointer, element

    def __add__(self, offset: Int | int) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.pointer, [_int(offset)]), self.element)

    def of(self, element: Any) -> Pointer:
        """The same memory, as elements of another type."""
        return Pointer(self.builder, self._as(element), element)

    def integer(self, index: Int | int) -> Int:
        """One int64 element."""
        return Int(self.builder, (self + index)._read(_I64))

    def broadcast(self, index: Int | int = 0) -> Vector:
        """One element in every lane."""
        return self._to_float(_spread(self.builder, (self + index)._read(self.element)))

    def load(self) -> Vector:
        return self._to_float(self._read(ir.VectorType(self.element, LANES)))

    def load_halves(self) -> Vector:
        """Float16 values, by their bits: not every processor has an instruction for it."""
        builder = self.builder

        def each(number: int) -> Any:
            return _INT_VECTOR([number] * LANES)

        bits = builder.sext(self._read(ir.VectorType(INT16, LANES)), _INT_VECTOR)
        size = builder.shl(builder.and_(bits, each(0x7FFF)), each(13))
        scaled = builder.fmul(builder.bitcast(size, _VECTOR), _vector(2.0**112))
        is_finite = builder.icmp_signed("<", size, each(0x7C00 << 13))
        finite, infinite = builder.bitcast(scaled, _INT_VECTOR), builder.or_(size, each(0x7F800000))
        sign = builder.and_(bits, each(-(2**31)))
        value = builder.or_(builder.select(is_finite, finite, infinite), sign)
        return Vector(builder, builder.bitcast(value, _VECTOR))

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.value, self._as(_VECTOR), align=1)

    def store_one(self, vector: Vector) -> None:
        """Store the first lane."""
        self.builder.store(_first_lane(vector), self.pointer, align=1)

    def load_first(self, count: Int) -> Vector:
        """Load `count` lanes at most, and zeros for the rest, whose memory is not touched."""
        name = f"llvm.masked.load.v{LANES}f32.p0v{LANES}f32"
        arguments = self._as(_VECTOR), _I32(1), _mask(count), _vector(0.0)
        return Vector(self.builder, _call(self.builder, name, _VECTOR, *arguments))

    def store_first(self, count: Int, vector: Vector) -> None:
        """Store `count` lanes at most."""
        name = f"llvm.masked.store.v{LANES}f32.p0v{LANES}f32"
        arguments = vector.value, self._as(_VECTOR), _I32(1), _mask(count)
        for partial in switch(count < LANES, (False, True)):
            if partial:  # masked stores are slow on many processors
                _call(self.builder, name, ir.VoidType(), *arguments)
            else:
                self.store(vector)

    def prefetch(self) -> None:
        """Start to fetch this cache line. The address need not be valid."""
        for_reading, to_level_2, as_data = _I32(0), _I32(2), _I32(1)
        arguments = self._as(ir.IntType(8)), for_reading, to_level_2, as_data
        _call(self.builder, "llvm.prefetch.p0i8", ir.VoidType(), *arguments)

    def _to_float(self, value: Any) -> Vector:
        is_float = self.element == FLOAT32
        return Vector(self.builder, value if is_float else self.builder.sitofp(value, _VECTOR))

    def _read(self, kind: Any) -> Any:
        return self.builder.load(self._as(kind), align=1)

    def _as(self, kind: Any) -> Any:
        return self.builder.bitcast(self.pointer, kind.as_pointer())


def loop(start: Int | int, stop: Int, step: Int | int = 1) -> Iterator[Int]:
    """`range` at run time, for a positive step. The body must not `break` or `return`."""
    with cgutils.for_range_slice(stop.builder, _int(start), stop.value, _int(step)) as (index, _):
        yield Int(stop.builder, index)


@contextmanager
def when(condition: Int) -> Iterator[None]:
    """`if` at run time, for a comparison."""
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


def _vector(number: Vector | float) -> Any:
    return number.value if isinstance(number, Vector) else _VECTOR([float(number)] * LANES)


def _first_lane(vector: Vector) -> Any:
    return vector.builder.extract_element(vector.value, _I32(0))


def _spread(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, scalar, _I32(0))
    return builder.shuffle_vector(first, empty, _INT_VECTOR([0] * LANES))


def _mask(count: Int) -> Any:
    """True in the first `count` lanes."""
    builder = count.builder
    few = builder.icmp_signed("<", count.value, _I64(LANES))
    lanes = builder.trunc(builder.select(few, count.value, _I64(LANES)), _I32)
    return builder.icmp_signed("<", _INT_VECTOR(list(range(LANES))), _spread(builder, lanes))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
