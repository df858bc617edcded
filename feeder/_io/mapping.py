"""Maps files into memory without keeping a file descriptor for each.

Python's `mmap` keeps one, so a few hundred corpora would use up the usual limit of 1,024.
"""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

from feeder._core.once import once

_lock = threading.Lock()
# By path, inode and size. While a file is mapped, no other file can get its inode.
_shared: "weakref.WeakValueDictionary[tuple[Path, int, int], _Mapping]" = (
    weakref.WeakValueDictionary()
)


def map_file(file: IO[bytes], *, writable: bool = False) -> memoryview:
    """Map all of a file, which may be closed afterwards. The mapping ends with its last view."""
    return np.asarray(_Mapping(file, writable)).data


def map_once(path: Path, file: IO[bytes]) -> memoryview:
    """Like `map_file`, but shares any mapping that this process has of the same file."""
    status = os.fstat(file.fileno())
    key = path, status.st_ino, status.st_size
    with _lock:
        mapping = _shared.get(key) if status.st_ino else None  # some file systems have no inodes
    if mapping is None:
        mapping = _Mapping(file, writable=False)
        with _lock:
            _shared[key] = mapping
    return np.asarray(mapping).data


def mapped_paths() -> set[Path]:
    """The files from `map_once` that are still in use."""
    with _lock:
        return {path for path, _, _ in _shared}


class _Mapping:
    """Owns mapped memory, and is the base of the arrays that view it."""

    def __init__(self, file: IO[bytes], writable: bool) -> None:
        size = os.fstat(file.fileno()).st_size
        if sys.platform == "win32":  # it keeps a handle, of which a process may have millions
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), size, access=access), np.uint8)
            address = self._memory.ctypes.data
        else:
            libc, protection = _libc(), mmap.PROT_READ | mmap.PROT_WRITE * writable
            address = libc.mmap(None, size, protection, mmap.MAP_SHARED, file.fileno(), 0)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(number := ctypes.get_errno(), os.strerror(number), file.name)
            # At exit, other threads may still be reading.
            weakref.finalize(self, libc.munmap, address, size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, not writable),
        }


@once
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    region = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = region
    return libc
