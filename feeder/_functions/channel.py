"""Carries messages between the daemon and one function process, with arrays in shared memory.

A message is pickled and goes through a pipe. Its arrays are written to the shared memory, or go
through the pipe too if they do not fit. The two ends take turns, so they need no lock.

The daemon copies the arrays that it receives. The function process uses them where they lie, and
says with each message how much of the memory it still uses. New arrays are written after that.
"""

import io
import mmap
import os
import pickle
import secrets
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feeder._core.memory_files import create_memory_file

_SIZE = 2**27  # only the pages that are used take memory
_ALIGNMENT = 64
_START = _ALIGNMENT  # the counters come before the arrays
_RESERVE_STEP = 2**18
_MALLOC_BLOCK = 2**24


class Pipe(Protocol):
    """One end of a `multiprocessing.Pipe`, whose class differs between platforms."""

    def send_bytes(self, buf: bytes) -> None: ...

    def recv_bytes(self) -> bytes: ...

    def poll(self, timeout: float) -> bool: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class _Placement(NamedTuple):
    """Where and how an array lies in the shared memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"]
    is_returned: bool = False  # whether it goes back to the daemon in the place that it came in


class SharedMemory:
    """Memory for two processes. It has no name in any folder, so it ends with its last user.

    The second process passes the first one's `handle`: a file descriptor, or a tag on Windows.
    """

    def __init__(self, handle: int | None = None) -> None:
        if sys.platform == "win32":
            self.handle = secrets.randbits(63) if handle is None else handle
            self._map = mmap.mmap(-1, _SIZE, f"feeder-{self.handle}")
        else:
            self.handle = _unnamed_file() if handle is None else handle
            weakref.finalize(self, os.close, self.handle)
            os.set_inheritable(self.handle, False)
            os.ftruncate(self.handle, _SIZE)
            self._map = mmap.mmap(self.handle, _SIZE)
        self._reserved = 0
        if not self.reserve(_START):
            raise OSError("the system refuses shared memory")
        self._counters = memoryview(self._map)[:16].cast("q")

    @property
    def call_number(self) -> int:
        """The call that the function process is making. It can be read after a crash."""
        return self._counters[0]

    @call_number.setter
    def call_number(self, number: int) -> None:
        self._counters[0] = number

    @property
    def first_free(self) -> int:
        """The offset after the last array that the function process still uses."""
        return self._counters[1] or _START

    @first_free.setter
    def first_free(self, offset: int) -> None:
        self._counters[1] = offset

    def reserve(self, end: int) -> bool:
        """Whether the memory up to `end` can be used. Touching a refused page would be SIGBUS."""
        if self._reserved < end <= _SIZE and sys.platform == "linux":
            end = _round_up(end, _RESERVE_STEP)
            try:
                os.posix_fallocate(self.handle, self._reserved, end - self._reserved)
            except OSError:
                return False
            self._reserved = end
        return end <= _SIZE

    def array(self, placement: _Placement) -> NDArray[Any]:
        offset, shape, dtype, order, _ = placement
        return np.ndarray(shape, dtype, self._map, offset, order=order)


class _Channel(ABC):
    """What both ends of a channel have in common."""

    def __init__(self, pipe: Pipe, memory: SharedMemory) -> None:
        self.pipe = pipe
        self.memory = memory
        self._next_offset = _START
        # Once it has freed a block this large, glibc keeps twice as much freed memory for reuse.
        # Otherwise the arrays of every chunk take new pages, which costs more than filling them.
        np.empty(_MALLOC_BLOCK, np.uint8)

    def receive(self) -> Any:
        return _Unpickler(io.BytesIO(self.pipe.recv_bytes()), self._load).load()

    def _encode(self, message: object, first_free: int) -> bytes:
        self._next_offset = first_free
        _Pickler(file := io.BytesIO(), self._store).dump(message)
        return file.getvalue()

    def _store(self, array: NDArray[Any]) -> _Placement | None:
        """Copies an array to the shared memory, if there is room."""
        offset = self._next_offset
        if (
            not array.size
            or array.dtype.hasobject
            or not self.memory.reserve(offset + array.nbytes)
        ):
            return None
        self._next_offset = _round_up(offset + array.nbytes, _ALIGNMENT)
        # The order in memory is kept, because it decides how NumPy's sums are rounded.
        is_transposed = array.ndim > 1 and abs(array.strides[0]) < abs(array.strides[-1])
        placement = _Placement(offset, array.shape, array.dtype, "F" if is_transposed else "C")
        self.memory.array(placement)[...] = array
        return placement

    @abstractmethod
    def _load(self, placement: _Placement) -> NDArray[Any]: ...


class DaemonChannel(_Channel):
    """The daemon's end of a channel.

    If a writable array comes back, its changes are copied to the original, which is then used.
    So a batch that a function changes in place stays in the memory that it is sent from.
    """

    def __init__(self, pipe: Pipe, memory: SharedMemory) -> None:
        super().__init__(pipe, memory)
        self._originals: dict[int, NDArray[Any]] = {}  # by offset

    def send(self, message: object) -> None:
        self.pipe.send_bytes(self._encode(message, self.memory.first_free))

    def forget_sent_arrays(self) -> None:
        self._originals.clear()

    def _store(self, array: NDArray[Any]) -> _Placement | None:
        if placement := super()._store(array):
            self._originals[placement.offset] = array
        return placement

    def _load(self, placement: _Placement) -> NDArray[Any]:
        values = self.memory.array(placement)
        original = self._originals.get(placement.offset) if placement.is_returned else None
        if original is None or not original.flags.writeable:
            return values.copy("K")
        original[...] = values
        return original


class WorkerChannel(_Channel):
    """The function process's end of a channel."""

    def __init__(self, pipe: Pipe, memory: SharedMemory) -> None:
        super().__init__(pipe, memory)
        # The arrays in the shared memory, by `id`. A view of one keeps it alive.
        self._borrowed: dict[int, tuple[weakref.ref[NDArray[Any]], _Placement, int]] = {}
        self._must_copy = False

    def encode(self, message: object) -> bytes:
        """The first half of sending. Drop the message before `send`, to free what it refers to."""
        return self._encode(message, self._first_free())

    def send(self, encoded: bytes, is_idle: bool = False) -> None:
        self.memory.first_free = first_free = self._first_free()
        if is_idle:
            # A function has kept an array. If it went on so, it would use up the shared memory.
            self._must_copy = first_free > _START
        self.pipe.send_bytes(encoded)

    def _first_free(self) -> int:
        self._borrowed = {
            key: each for key, each in self._borrowed.items() if each[0]() is not None
        }
        end = max((end for _, _, end in self._borrowed.values()), default=_START)
        return _round_up(end, _ALIGNMENT)

    def _store(self, array: NDArray[Any]) -> _Placement | None:
        if borrowed := self._borrowed.get(id(array)):
            _, placement, _ = borrowed
            if (array.shape, array.dtype) == (placement.shape, placement.dtype):
                return placement._replace(is_returned=True)
        return super()._store(array)

    def _load(self, placement: _Placement) -> NDArray[Any]:
        array = self.memory.array(placement)
        if self._must_copy:
            return array.copy("K")
        self._borrowed[id(array)] = weakref.ref(array), placement, placement.offset + array.nbytes
        return array


class _Pickler(pickle.Pickler):
    """A pickler that leaves out the arrays for which `store` finds another place."""

    def __init__(self, file: io.BytesIO, store: Callable[[NDArray[Any]], object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._store = store

    def persistent_id(self, value: object) -> object:
        return self._store(value) if type(value) is np.ndarray else None


class _Unpickler(pickle.Unpickler):
    """An unpickler that gets the arrays that were left out from `load`."""

    def __init__(self, file: io.BytesIO, load: Callable[[_Placement], NDArray[Any]]) -> None:
        super().__init__(file)
        self._load = load

    def persistent_load(self, placement: _Placement) -> NDArray[Any]:
        return self._load(placement)


def _unnamed_file() -> int:
    with suppress(OSError):
        return create_memory_file("feeder-functions")  # the size of /dev/shm does not limit it
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
