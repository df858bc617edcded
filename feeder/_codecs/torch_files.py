"""Loads `torch.save` files without torch. Each tensor comes back as an `ArrayRef`.

Such a file is a zip archive without compression: a pickle, and a member for each storage.
"""

import os
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from feeder._codecs.array_refs import BFLOAT16, ArrayRef
from feeder._codecs.pickle_opcodes import AllowedCallable, ByteRange, PickleError
from feeder._codecs.pickles import (
    UnloadableFileError,
    array_in_range,
    checked_sizes,
    damaged_file_error,
    open_pickle_file,
    unpickle,
)
from feeder._codecs.zips import ZIP_MAGIC, member_start

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BLOCK_BYTES = 1 << 20
_DTYPES = {
    "Bool": "|b1",
    "Byte": "|u1",
    "Char": "|i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "BFloat16": BFLOAT16,
    "Float": "<f4",
    "Double": "<f8",
}


@dataclass(frozen=True, slots=True)
class _TorchStorage:
    """A torch storage: the dtype and the position of the flat buffer that tensors are views of."""

    dtype: str
    data: ByteRange | None = None
    """None if this represents a storage class, such as `torch.FloatStorage`."""


def load_torch(path: str | Path) -> Any:
    """Load the value in a `torch.save` file. Raises `DataError`."""
    with open_pickle_file(path) as file, open_pickle_file(path) as headers:
        archive = _TorchArchive(path, headers)
        pickle = archive.checked_member("data.pkl")
        file.seek(pickle.offset)
        names = {
            **_TORCH_NAMES,
            "torch._utils._rebuild_tensor_v2": AllowedCallable(partial(_rebuild_tensor, str(path))),
        }
        return unpickle(path, file, pickle.offset + pickle.size, names, archive.storage)


class _TorchArchive:
    """The zip archive that `torch.save` writes, with the position of each member."""

    def __init__(self, path: str | Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self._members = self._read_directory()
        if "byteorder" in self._members:
            order = self.checked_member("byteorder")
            if self._read(order.offset, min(order.size, 16)) != b"little":
                raise UnloadableFileError(
                    path, "it is from a big-endian machine; save it again on this one"
                )

    def storage(self, key: Any) -> _TorchStorage:
        """Find the storage that a persistent id in the pickle refers to."""
        tag, kind, name, _device, _count = key
        if tag != "storage" or not isinstance(kind, _TorchStorage) or not isinstance(name, str):
            raise TypeError
        return _TorchStorage(kind.dtype, self._member(f"data/{name[:100]}"))

    def checked_member(self, name: str) -> ByteRange:
        """Find a member and verify its checksum.

        Storages are not verified, as in torch itself, because indexing would have to read them all.
        """
        try:
            data = self._member(name)
        except PickleError as error:
            raise damaged_file_error(self._path, 0, str(error)) from None
        checksum = 0
        for done in range(0, data.size, _BLOCK_BYTES):
            block = self._read(data.offset + done, min(_BLOCK_BYTES, data.size - done))
            checksum = zlib.crc32(block, checksum)
        if data.checksum not in (checksum, 0):  # torch can be told to write none
            raise damaged_file_error(self._path, data.offset, f"{name} does not match its checksum")
        return data

    def _read_directory(self) -> dict[str, tuple[int, int, int]]:
        """Each member's header offset, size and checksum, by its name without the top folder."""
        head = self._read(0, 32)
        if _LEGACY_MAGIC in head:
            cause = "it is in the format of torch 1.5 and earlier; load it and save it again"
            raise UnloadableFileError(self._path, cause)
        if not head.startswith(ZIP_MAGIC):
            raise damaged_file_error(self._path, 0, "not a file that torch.save wrote")
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError):
            cause = "the zip directory at its end is missing or damaged"
            raise damaged_file_error(self._path, self._size, cause) from None
        for each in members:
            if each.compress_type != zipfile.ZIP_STORED:
                raise damaged_file_error(
                    self._path, each.header_offset, "a member that is compressed"
                )
        return {
            each.filename.partition("/")[2]: (each.header_offset, each.file_size, each.CRC)
            for each in members
        }

    def _member(self, name: str) -> ByteRange:
        if name not in self._members:
            raise PickleError(f"the archive has no {name!r}")
        at, size, checksum = self._members[name]
        offset = member_start(self._file, at)
        if offset is not None and offset + size <= self._size:
            return ByteRange(offset, size, size, checksum)
        raise damaged_file_error(self._path, at, f"{name!r} is not where the zip directory says")

    def _read(self, at: int, count: int) -> bytes:
        self._file.seek(at)
        return self._file.read(count)


def _rebuild_tensor(
    path: str, storage: Any, start: Any, shape: Any, strides: Any, *others: Any
) -> ArrayRef:
    if not isinstance(storage, _TorchStorage) or storage.data is None:
        raise TypeError
    _requires_grad, _hooks, *flags = others
    if len(flags) > 1 or any(flags):
        raise PickleError("a tensor with a pending negation or conjugation")
    width = ArrayRef(path, storage.dtype, ()).itemsize
    steps = tuple(width * each for each in checked_sizes(strides))
    (start,) = checked_sizes((start,))
    if len(checked_sizes(shape)) != len(steps):
        raise ValueError
    return array_in_range(path, storage.data, storage.dtype, shape, steps, width * start)


_TORCH_NAMES = {
    "torch._utils._rebuild_parameter": AllowedCallable(lambda tensor, _grad, _hooks: tensor),
    **{f"torch.{name}Storage": _TorchStorage(dtype) for name, dtype in _DTYPES.items()},
}
