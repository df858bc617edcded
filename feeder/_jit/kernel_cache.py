"""Keeps the machine code of kernels on disk, in place of Numba's own cache.

Numba runs a damaged file without noticing, ignores a folder that is read-only, never removes a
file, and takes 50 MB to set up its compiler even for code that is compiled already.
"""

import hashlib
import inspect
import logging
import os
import pickle
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

_log = logging.getLogger(__name__)

_DAY = 24 * 3600
_UNUSED_DAYS = 30
_CHECKSUM_BYTES = 32


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one kernel: a file with a SHA-256 of the rest, and then the pickled code.

    The function's `__qualname__` must change whenever its machine code would.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._source = Path(inspect.getfile(function))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        for path in self._paths(target_context.codegen()):
            with suppress(OSError):
                content = path.read_bytes()
                checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if checksum == hashlib.sha256(data).digest():
                    with suppress(OSError):
                        if _idle_days(path) > 1:
                            os.utime(path)
                    return CompileResult._rebuild(target_context, *pickle.loads(data))
                _log.warning("%s is damaged, so its code is compiled again.", path)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # addresses that only this process has
            return
        path, data = self._paths(cres.codegen)[-1], dumps(cres._reduce())
        temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        _remove_unused(path.parent)
        try:
            temporary.write_bytes(hashlib.sha256(data).digest() + data)
            temporary.replace(path)
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            _log.info(
                "Compiling without a cache, so every start is slow. Set NUMBA_CACHE_DIR to a "
                "writable folder. The cause is: %s",
                error,
            )

    def _paths(self, codegen: Any) -> list[Path]:
        """The kernel's file in each folder, up to the first one that is writable."""
        target = codegen.magic_tuple(), self._function.__code__.co_code, _python_tag()
        key = hashlib.sha256(repr(target).encode()).hexdigest()[:8]
        name = f"{self._source.stem}.{self._function.__qualname__}-{key}.nbc"
        folders = [
            *([Path(numba.config.CACHE_DIR, "feeder")] if numba.config.CACHE_DIR else []),
            self._source.parent / "__pycache__",
            platformdirs.user_cache_path("feeder", False) / "kernels",
        ]
        last = next((at for at, folder in enumerate(folders) if _is_writable(folder)), len(folders))
        return [folder / name for folder in folders[: last + 1]]


def _python_tag() -> str:
    return f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}"


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK)
    return False


def _remove_unused(folder: Path) -> None:
    """Remove the code of earlier versions, and the temporary files of processes that died."""
    with suppress(OSError):
        for path in folder.glob("*.nb[ic]*"):
            with suppress(OSError):
                if _idle_days(path) > _UNUSED_DAYS:
                    path.unlink()


def _idle_days(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / _DAY
