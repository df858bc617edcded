"""Compiles kernels with Numba, and caches the machine code on disk where it can."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_type_hints

import llvmlite
import numba
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

from feeder._core import arrays
from feeder._core.errors import SettingsError
from feeder._jit.kernel_cache import KernelCache
from feeder._jit.sources import imported_sources

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

# Native code allocates nothing and raises nothing, so it needs no reference counts or zero checks.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_NATIVE_TYPES = {
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    arrays.Bytes: types.uint8[::1],
    arrays.Mask: types.boolean[::1],
    arrays.Shorts: types.int16[::1],
    arrays.Ints: types.int64[::1],
    arrays.UInt64s: types.uint64[::1],
    arrays.Floats: types.float32[::1],
    arrays.Doubles: types.float64[::1],
    arrays.Bytes2D: types.uint8[:, ::1],
    arrays.Ints2D: types.int64[:, ::1],
    arrays.Floats2D: types.float32[:, ::1],
    arrays.Doubles2D: types.float64[:, ::1],
    arrays.Floats3D: types.float32[:, :, ::1],
}

# The features of the processor that the code is compiled for, such as "+avx,+avx2,-avx512f".
CPU_FEATURES: str = (
    get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)

_dispatchers: list[Any] = []  # They own the machine code, so they must stay alive.


def native(function: _Function) -> _Function:
    """Mark a helper that kernels can call. Numba compiles it along with them."""
    return cast(_Function, register_jitable(**_OPTIONS)(function))


def compile_kernel(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Compile `function` for the types that it is annotated with.

    The result skips Numba's dispatch on argument types. That makes calls cheaper, and no argument,
    such as a read-only array, can start another compilation.
    """
    return cast(Callable[..., _Result], _compile_with_cache(function, _OPTIONS).entry_point)


def compile_callback(function: Callable[..., int]) -> int:
    """Compile a function of 64-bit integers that C code can call, and return its address."""
    result = _compile_with_cache(function, _OPTIONS | {"no_cfunc_wrapper": False})
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def _compile_with_cache(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    if numba.config.DISABLE_JIT:
        raise SettingsError("NUMBA_DISABLE_JIT is set, but Feeder needs compiled code. Unset it.")
    # Cache files are named after the function. With the digest in the name, edits anywhere take
    # effect, and processes that race to write one file all write the same code.
    function.__qualname__ = f"{function.__name__}_{_digest(function.__module__)}"
    dispatcher = numba.njit(nogil=True, **options)(function)
    dispatcher._cache = KernelCache(function)
    _dispatchers.append(dispatcher)
    dispatcher.compile(_annotated_types(function))
    (result,) = dispatcher.overloads.values()
    return result


def _annotated_types(owner: Any) -> tuple[Any, ...]:
    """Return the Numba types of a function's arguments, or of a named tuple's fields."""
    return tuple(
        _NATIVE_TYPES.get(hint) or types.BaseTuple.from_types(_annotated_types(hint), hint)
        for name, hint in get_type_hints(owner, include_extras=True).items()
        if name != "return"
    )


def _digest(module: str) -> str:
    """Hash everything that shapes the machine code of the kernels in `module`."""
    target = numba.__version__, llvmlite.__version__, numba.config.CPU_NAME, CPU_FEATURES
    sources = sorted(imported_sources(module, __name__).items())
    return hashlib.sha256(repr((target, sources)).encode()).hexdigest()[:16]
