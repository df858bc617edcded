"""NumPy's default random generator, for native code.

It gives the same numbers as `np.random.default_rng(seed)`, whose construction alone holds the GIL
for longer than a transform may. A state is a tuple, so that it stays in registers: each function
takes one, and returns the next one with its result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.random import _constants as ziggurat

from feeder._core.arrays import UInt64s
from feeder._jit.compiler import native

_U = np.uint64  # Numba would make a float of any mix of signed and unsigned integers.
_UInt128 = tuple[Any, Any]  # the high and the low half

# PCG64's state and increment, and the unused half of the last output, or else _NO_SPARE.
RandomState = tuple[_UInt128, _UInt128, Any]

_MULTIPLIER = _U(0x2360ED051FC65DA4), _U(0x4385DF649FCCF645)
_WORD, _NO_SPARE = _U(2**32 - 1), _U(2**32)
# The constants of NumPy's SeedSequence. The pairs are a hash's first key and its multiplier.
_POOL_HASH, _STATE_HASH = (_U(0x43B0D7E5), _U(0x931E8875)), (_U(0x8B51F9DD), _U(0x58F38DED))
_MIX_LEFT, _MIX_RIGHT = _U(0xCA01F9DD), _U(0x4973F715)

# Of 32 random bits, the lowest 8 choose a layer, the next is the sign, and the others are the size.
_LIMITS = np.tile(ziggurat.ki_float.astype(np.uint64) << _U(9), 2)
_WIDTHS, _HEIGHTS = np.concatenate([ziggurat.wi_float, -ziggurat.wi_float]), ziggurat.fi_float
_TAIL, _TAIL_INVERSE = ziggurat.ziggurat_nor_r_f, ziggurat.ziggurat_nor_inv_r_f


def _multiply_add(context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` of 128-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)

        def join(pair: Any) -> Any:
            high, low = (builder.zext(builder.extract_value(pair, n), wide) for n in (0, 1))
            return builder.or_(builder.shl(high, wide(64)), low)

        result = builder.add(builder.mul(join(values[0]), join(values[1])), join(values[2]))
        halves = [builder.lshr(result, wide(64)), result]
        return context.make_tuple(builder, pair, [builder.trunc(h, ir.IntType(64)) for h in halves])

    pair = types.UniTuple(types.uint64, 2)
    return pair(pair, pair, pair), generate


multiply_add: Callable[[_UInt128, _UInt128, _UInt128], _UInt128] = intrinsic(_multiply_add)


@native
def seeded(seed: Any, pool: UInt64s) -> RandomState:
    """Return the first state for a 64-bit seed. `pool` is scratch memory for 8 numbers."""
    key, factor = _POOL_HASH
    pool[0], pool[1], pool[2], pool[3] = seed & _WORD, seed >> _U(32), 0, 0
    for i in range(4):
        key, pool[i] = _hash(key, factor, pool[i])
    for source in range(4):
        for target in range(4):
            if source != target:
                key, hashed = _hash(key, factor, pool[source])
                mixed = (_MIX_LEFT * pool[target] - _MIX_RIGHT * hashed) & _WORD
                pool[target] = mixed ^ mixed >> _U(16)
    key, factor = _STATE_HASH
    for i in range(4):
        key, low = _hash(key, factor, pool[2 * i % 4])
        key, high = _hash(key, factor, pool[2 * i % 4 + 1])
        pool[4 + i] = high << _U(32) | low
    one = _U(0), _U(1)
    increment = multiply_add((pool[6], pool[7]), (_U(0), _U(2)), one)
    start = multiply_add((pool[4], pool[5]), one, increment)
    return multiply_add(start, _MULTIPLIER, increment), increment, _NO_SPARE


@native
def random(state: RandomState) -> tuple[RandomState, float]:
    """Return a float64 from [0, 1)."""
    state, bits = _next_64(state)
    return state, (bits >> _U(11)) * 2.0**-53


@native
def integer(state: RandomState, count: int) -> tuple[RandomState, Any]:
    """Return an integer from [0, count), by Lemire's method. `count` is below 2**32."""
    size = _U(count)
    while count > 1:
        state, bits = _next_32(state)
        if bits * size & _WORD >= (_NO_SPARE - size) % size:
            return state, np.int64(bits * size >> _U(32))
    return state, 0


@native
def fill_normal(state: RandomState, out: Any) -> RandomState:
    """Fill a float32 array from the standard normal distribution, by the ziggurat method."""
    done = 0
    while done < len(out):
        # Nearly every output of the generator gives two values at once.
        while state[2] == _NO_SPARE and done + 2 < len(out):
            next_state, bits = _next_64(state)
            first, second = bits & _WORD, bits >> _U(32)
            if not _is_accepted(first) & _is_accepted(second):
                break
            out[_U(done)], out[_U(done + 1)] = _candidate(first), _candidate(second)
            state, done = next_state, done + 2
        state, bits = _next_32(state)
        layer, value = bits & _U(255), _candidate(bits)
        if not _is_accepted(bits):
            if layer == 0:
                state, value = _normal_tail(state)
                value = -value if bits >> _U(17) & _U(1) else value
            else:
                state, height = _random_float32(state)
                height = (_HEIGHTS[layer - _U(1)] - _HEIGHTS[layer]) * height + _HEIGHTS[layer]
                if height >= np.exp(-0.5 * value * value):
                    continue
        out[_U(done)] = value
        done += 1
    return state


@native
def _candidate(bits: Any) -> Any:
    return np.float32(np.int64(bits >> _U(9))) * _WIDTHS[bits & _U(511)]


@native
def _is_accepted(bits: Any) -> Any:
    return bits < _LIMITS[bits & _U(511)]


@native
def _normal_tail(state: RandomState) -> tuple[RandomState, Any]:
    while True:
        state, first = _random_float32(state)
        state, second = _random_float32(state)
        x, y = -_TAIL_INVERSE * np.log1p(-first), -np.log1p(-second)
        if y + y > x * x:
            return state, _TAIL + x


@native
def _random_float32(state: RandomState) -> tuple[RandomState, Any]:
    state, bits = _next_32(state)
    return state, np.float32(bits >> _U(8)) * np.float32(2.0**-24)


@native
def _next_32(state: RandomState) -> tuple[RandomState, Any]:
    if state[2] != _NO_SPARE:
        return (state[0], state[1], _NO_SPARE), state[2]
    state, bits = _next_64(state)
    return (state[0], state[1], bits >> _U(32)), bits & _WORD


@native
def _next_64(state: RandomState) -> tuple[RandomState, Any]:
    high, low = multiply_add(state[0], _MULTIPLIER, state[1])
    bits, turn = high ^ low, high >> _U(58)
    return ((high, low), state[1], state[2]), bits >> turn | bits << (_U(64) - turn & _U(63))


@native
def _hash(key: Any, factor: Any, word: Any) -> tuple[Any, Any]:
    """Return the next key, and the hash of a 32-bit word."""
    next_key = key * factor & _WORD
    hashed = (word ^ key) * next_key & _WORD
    return next_key, hashed ^ hashed >> _U(16)
