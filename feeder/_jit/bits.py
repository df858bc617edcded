"""Processor instructions for reading bit streams. Only native code can call them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from feeder._core.arrays import Bytes


def _load_big_endian(context: Any, data: Any, offset: Any) -> Any:
    """Load the 64 bits that start at byte `offset` of `data`. Bounds are not checked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(data)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(start, [values[1]]), ir.IntType(64).as_pointer())
        return builder.bswap(builder.load(address, align=1))

    return types.int64(data, types.int64), generate


def _leading_zeros(context: Any, value: Any) -> Any:
    """Count the zero bits above the highest one bit of a 64-bit integer. Zero has 64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctlz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


load_big_endian: Callable[[Bytes, int], int] = intrinsic(_load_big_endian)
leading_zeros: Callable[[int], int] = intrinsic(_leading_zeros)
