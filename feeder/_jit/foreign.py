"""Calls to C functions, and access to memory, by address. Only native code can use them.

An address is an ordinary argument, so cached machine code stays valid wherever a library is loaded.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from feeder._core.arrays import Bytes, Ints

_I64 = ir.IntType(64)
_POINTER = ir.IntType(8).as_pointer()


def _caller(result_bits: int) -> Any:
    def call(context: Any, function: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            integers = [
                context.cast(builder, builder.extract_value(values[1], i), each, types.int64)
                for i, each in enumerate(arguments)
            ]
            prototype = ir.FunctionType(ir.IntType(result_bits), [_I64] * len(integers))
            result = builder.call(builder.inttoptr(values[0], prototype.as_pointer()), integers)
            return builder.sext(result, _I64)

        return types.int64(types.int64, arguments), generate

    return intrinsic(call)


def _viewer(item: Any) -> Any:
    def view(context: Any, address: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array = context.make_array(signature.return_type)(context, builder)
            data, size = builder.inttoptr(values[0], array.data.type), _I64(item.bitwidth // 8)
            populate_array(array, data, [values[1]], [size], size, None)
            return array._getvalue()

        return item[::1](types.int64, types.int64), generate

    return intrinsic(view)


def _address_of(context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, _I64)

    return types.int64(array), generate


def _as_record(context: Any, kind: Any, row: Any) -> Any:
    result = types.NamedUniTuple(row.dtype, len(kind.instance_class._fields), kind.instance_class)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(row)(context, builder, values[1]).data
        return builder.load(builder.bitcast(data, context.get_value_type(result).as_pointer()))

    return result(kind, row), generate


def _move(context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        move = builder.module.declare_intrinsic("llvm.memmove", [_POINTER, _POINTER, _I64])
        pointers = [builder.inttoptr(value, _POINTER) for value in values[:2]]
        builder.call(move, [*pointers, values[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate


call: Callable[[int, tuple[int, ...]], int] = _caller(64)
"""Calls a function that takes integers and pointers, and returns a pointer or a 64-bit integer.

It must not be variadic, because some platforms pass such arguments in another way.
"""
call_int: Callable[[int, tuple[int, ...]], int] = _caller(32)
"""The same for a function that returns a C `int`."""
bytes_at: Callable[[int, int], Bytes] = _viewer(types.uint8)
ints_at: Callable[[int, int], Ints] = _viewer(types.int64)
address_of: Callable[[Any], int] = intrinsic(_address_of)
as_record: Callable[[type[Any], Ints], Any] = intrinsic(_as_record)
"""Copies a contiguous row into a named tuple of this class, like its `_make`."""
move: Callable[[int, int, int], None] = intrinsic(_move)
"""C's `memmove`."""
