"""`torch.save` files, without torch. Each tensor comes back as an `ArrayRef`.

Such a file is a zip archive without compression: a pickle, and a member for each storage.
"""

import os
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from feeder._codecs.array_refs import BFLOAT16, ArrayRef, checked_sizes, view_of
from feeder._codecs.pickle_opcodes import Blob, Maker, PickleError
from feeder._codecs.pickles import UnloadableFileError, damaged, opened, run_pickle
from feeder._codecs.zips import ZIP_MAGIC, member_start

_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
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
class _Storage:
    dtype: str
    blob: Blob | None = None
    """None for the class of storages."""


def load_torch(path: str | Path) -> Any:
    """The value in a `torch.save` file. Raises `DataError`."""
    with opened(path) as file, opened(path) as headers:
        archive = _Archive(path, headers)
        pickle = archive.checked_member("data.pkl")
        file.seek(pickle.offset)
        names = {**_NAMES, "torch._utils._rebuild_tensor_v2": Maker(partial(_tensor, str(path)))}
        return run_pickle(path, file, pickle.offset + pickle.size, names, archive.storage)


class _Archive:
    def __init__(self, path: str | Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._members = self._directory()
        if "byteorder" in self._members:
            order = self.checked_member("byteorder")
            if self._read(order.offset, min(order.size, 16)) != b"little":
                raise UnloadableFileError(
                    path, "it is from a big-endian machine; save it again on this one"
                )

    def storage(self, key: Any) -> _Storage:
        """The storage that a pickle refers to."""
        tag, kind, name, _device, _count = key
        if tag != "storage" or not isinstance(kind, _Storage) or not isinstance(name, str):
            raise TypeError
        return _Storage(kind.dtype, self._member(f"data/{name[:100]}"))

    def checked_member(self, name: str) -> Blob:
        """Storages go unchecked, as in torch itself: indexing would have to read them all."""
        try:
            blob = self._member(name)
        except PickleError as error:
            raise damaged(self._path, 0, str(error)) from None
        checksum = 0
        for done in range(0, blob.size, _BLOCK_BYTES):
            block = self._read(blob.offset + done, min(_BLOCK_BYTES, blob.size - done))
            checksum = zlib.crc32(block, checksum)
        if blob.checksum not in (checksum, 0):  # torch can be told to write none
            raise damaged(self._path, blob.offset, f"{name} does not match its checksum")
        return blob

    def _directory(self) -> dict[str, tuple[int, int, int]]:
        """Header offset, size and checksum by name, less the folder that all lie in."""
        head = self._read(0, 32)
        if _OLD_MAGIC in head:
            cause = "it is in the format of torch 1.5 and earlier; load it and save it again"
            raise UnloadableFileError(self._path, cause)
        if not head.startswith(ZIP_MAGIC):
            raise damaged(self._path, 0, "not a file that torch.save wrote")
        try:
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError):
            cause = "the zip directory at its end is missing or damaged"
            raise damaged(self._path, self._size, cause) from None
        for each in members:
            if each.compress_type != zipfile.ZIP_STORED:
                raise damaged(self._path, each.header_offset, "a member that is compressed")
        return {
            each.filename.partition("/")[2]: (each.header_offset, each.file_size, each.CRC)
            for each in members
        }

    def _member(self, name: str) -> Blob:
        if name not in self._members:
            raise PickleError(f"the archive has no {name!r}")
        at, size, checksum = self._members[name]
        offset = member_start(self._file, at)
        if offset is not None and offset + size <= self._size:
            return Blob(offset, size, size, checksum)
        raise damaged(self._path, at, f"{name!r} is not where the zip directory says")

    def _read(self, at: int, count: int) -> bytes:
        self._file.seek(at)
        return self._file.read(count)


def _tensor(
    path: str, storage: Any, start: Any, shape: Any, strides: Any, *others: Any
) -> ArrayRef:
    if not isinstance(storage, _Storage) or storage.blob is None:
        raise TypeError
    _requires_grad, _hooks, *flags = others
    if len(flags) > 1 or any(flags):
        raise PickleError("a tensor that is yet to be negated or conjugated")
    width = ArrayRef(path, storage.dtype, ()).itemsize
    steps = tuple(width * each for each in checked_sizes(strides))
    (start,) = checked_sizes((start,))
    if len(checked_sizes(shape)) != len(steps):
        raise ValueError
    return view_of(path, storage.blob, storage.dtype, shape, steps, width * start)


_NAMES = {
    "torch._utils._rebuild_parameter": Maker(lambda tensor, _grad, _hooks: tensor),
    **{f"torch.{name}Storage": _Storage(dtype) for name, dtype in _DTYPES.items()},
}
