"""Finds the arrays in `.npy` and `.npz` files. Nothing is ever unpickled."""

import io
import math
import os
import re
import struct
import zipfile
import zlib
from typing import IO, BinaryIO

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feeder._codecs.array_refs import DTYPES, MAX_ARRAY_BYTES, ArrayRef, EncodedSpan
from feeder._codecs.zips import member_start
from feeder._io.source import BadDataError, ByteSource, open_file
from feeder._io.text import MAX_LINE_CHARACTERS

_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 16
_MAX_MEMBERS = 256
_MAX_SCALAR_BYTES = 4 * MAX_LINE_CHARACTERS
# NumPy's own parser compiles the header as Python, which is slow and raises errors of any kind.
_DTYPE = re.compile(rb"'descr': *'([<>|][A-Za-z]\d{0,9})'")
_ORDER = re.compile(rb"'fortran_order': *(True|False)")
_SHAPE = re.compile(rb"'shape': *\(((?:\d{1,18}L?, *)*(?:\d{1,18}L?)?)\)")
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)


class NumpyFileContents(Struct, array_like=True):
    """The arrays and the scalars in one `.npy` or `.npz` file, by name."""

    arrays: dict[str, ArrayRef]
    """Their axes are in the order in which they were saved."""
    scalars: dict[str, str]
    """Single numbers and strings, as text."""


def scan_numpy_file(path: str) -> NumpyFileContents:
    """List what a file holds, whatever its suffix. The one array of an `.npy` file is named ""."""
    contents = NumpyFileContents({}, {})
    with open_file(path) as file:
        prefix = file.read(len(_MAGIC))
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if prefix == _MAGIC:
            _add_array(contents, "", file, size, ArrayRef(path, "", ()))
        elif prefix.startswith(b"PK"):
            _add_members(contents, file, path, size)
        else:
            raise BadDataError(
                "not a NumPy file: no signature at offset 0" if size else "empty file"
            )
    return contents


def scan_npy_range(source: ByteSource, path: str, offset: int, size: int) -> ArrayRef | str:
    """Refer to the array of an `.npy` file inside the archive `path`, or say what is wrong."""
    contents = NumpyFileContents({}, {})
    try:
        data = source.read(offset, size if size < MAX_ARRAY_BYTES else _MAX_HEADER_BYTES)
        _add_array(contents, "", io.BytesIO(data), size, ArrayRef(path, "", (), offset))
    except BadDataError as error:
        return str(error)
    return contents.arrays.get("", "a single value")


def _add_members(contents: NumpyFileContents, file: BinaryIO, path: str, size: int) -> None:
    try:
        archive = zipfile.ZipFile(file)
    except _ZIP_ERRORS:
        raise BadDataError(
            f"half written or damaged: no list of members before the end, at offset {size:,}"
        ) from None
    if len(members := archive.infolist()) > _MAX_MEMBERS:
        raise BadDataError(f"over {_MAX_MEMBERS} members: save one file for each clip")
    for member in members:
        name, at = member.filename.removesuffix(".npy"), member.header_offset
        try:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise BadDataError("compressed in a way that NumPy never uses")
            if (start := member_start(file, at)) is None:
                raise BadDataError("damaged: not where the zip directory says")
            if member.compress_type == zipfile.ZIP_STORED:
                location = ArrayRef(path, "", (), start)
            else:
                location = ArrayRef(
                    path, "", (), 0, None, EncodedSpan("deflate", start, member.compress_size)
                )
            # Reading a member to its end checks its CRC.
            with archive.open(member) as stream:
                _add_array(contents, name, stream, member.file_size, location)
        except BadDataError as error:
            raise BadDataError(f"{error} (in `{name}`, the member at offset {at:,})") from None
        except _ZIP_ERRORS as error:
            raise BadDataError(f"damaged: the member at offset {at:,} ({error})") from None


def _add_array(
    contents: NumpyFileContents, name: str, stream: IO[bytes], size: int, location: ArrayRef
) -> None:
    """Add the one array in `stream`, whose `size` bytes begin at `location`."""
    header, header_size = _read_header(stream)
    dtype, shape, is_fortran = _parse_header(header)
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if needed > (MAX_ARRAY_BYTES if shape else _MAX_SCALAR_BYTES):
        raise BadDataError(f"too large: the values at offset {header_size} take {needed:,} bytes")
    if size != header_size + needed:
        raise BadDataError(
            f"half written or damaged: it ends at offset {size:,}, not {header_size + needed:,}"
        )
    checksum, found, data = zlib.crc32(header), 0, b""
    while found <= needed and (block := stream.read(_MAX_SCALAR_BYTES)):
        checksum, found, data = zlib.crc32(block, checksum), found + len(block), block
    if found != needed:
        raise BadDataError(f"half written or damaged: it ends at offset {header_size + found:,}")
    if not shape:
        contents.scalars[name] = _scalar_to_text(data, dtype, header_size)
        return
    ref = replace(location, dtype=dtype, offset=location.offset + header_size, checksum=checksum)
    ref = replace(ref, shape=shape[::-1]).transposed() if is_fortran else replace(ref, shape=shape)
    contents.arrays[name] = ref


def _read_header(stream: IO[bytes]) -> tuple[bytes, int]:
    """Read the header's text. Also returns the offset of the values."""
    prefix = stream.read(len(_MAGIC) + 2)
    if not prefix.startswith(_MAGIC) or prefix[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise BadDataError("not a NumPy array: no known signature at offset 0")
    prefix += stream.read(2 if prefix[6] == 1 else 4)
    length = int.from_bytes(prefix[8:], "little")
    header = stream.read(min(length, _MAX_HEADER_BYTES))
    if len(header) < length or not header.endswith(b"\n"):
        raise BadDataError("half written or damaged: the header at offset 8 has no end")
    return header, len(prefix) + length


def _parse_header(header: bytes) -> tuple[str, tuple[int, ...], bool]:
    """The dtype, the shape, and whether the values are in Fortran order."""
    dtype, order, shape = (pattern.search(header) for pattern in (_DTYPE, _ORDER, _SHAPE))
    if not (dtype and order and shape):
        raise BadDataError("not plain numbers, or damaged: the header at offset 8")
    name, counts = dtype[1].decode(), tuple(map(int, re.findall(rb"\d+", shape[1])))
    if name[1] == "O":
        raise BadDataError("pickled objects, which are never loaded: see the header at offset 8")
    is_string = not counts and re.fullmatch(r"([<>]U|\|S)\d{1,7}", name)
    if name not in DTYPES and not is_string:
        raise BadDataError(f"not plain numbers: the header at offset 8 gives the type {name}")
    return name, counts, order[1] == b"True"


def _scalar_to_text(data: bytes, dtype: str, offset: int) -> str:
    if dtype in DTYPES:
        number = np.frombuffer(data, dtype)[0]
        return str(int(number) if dtype == "|b1" else number)
    encoding = {"<": "utf-32-le", ">": "utf-32-be", "|": "utf-8"}[dtype[0]]
    try:
        return data.decode(encoding).rstrip("\0")
    except UnicodeDecodeError as error:
        raise BadDataError(f"not Unicode: the string at offset {offset + error.start}") from None
