"""Finds the arrays in `.npy` and `.npz` files. Nothing is ever unpickled."""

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
from feeder._io.source import BadDataError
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
    arrays: dict[str, ArrayRef]
    """With their axes as they were saved."""
    scalars: dict[str, str]
    """Single numbers and strings, as text."""


def look_into(path: str) -> NumpyFileContents:
    """What a file holds, whatever its suffix says. The one array of an `.npy` file is named ""."""
    contents = NumpyFileContents({}, {})
    with open(path, "rb") as file:  # noqa: PTH123
        opening = file.read(len(_MAGIC))
        size = os.fstat(file.fileno()).st_size
        file.seek(0)
        if opening == _MAGIC:
            _take(contents, "", file, size, ArrayRef(path, "", ()))
        elif opening.startswith(b"PK"):
            _take_members(contents, file, path, size)
        else:
            raise BadDataError(
                "not a NumPy file: no signature at offset 0" if size else "empty file"
            )
    return contents


def _take_members(contents: NumpyFileContents, file: BinaryIO, path: str, size: int) -> None:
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
                place = ArrayRef(path, "", (), start)
            else:
                place = ArrayRef(
                    path, "", (), 0, None, EncodedSpan("deflate", start, member.compress_size)
                )
            # Reading a member to its end checks its CRC.
            with archive.open(member) as stream:
                _take(contents, name, stream, member.file_size, place)
        except BadDataError as error:
            raise BadDataError(f"{error} (in `{name}`, the member at offset {at:,})") from None
        except _ZIP_ERRORS as error:
            raise BadDataError(f"damaged: the member at offset {at:,} ({error})") from None


def _take(
    contents: NumpyFileContents, name: str, stream: IO[bytes], size: int, place: ArrayRef
) -> None:
    """Add the one array in `stream`, whose `size` bytes begin at `place`."""
    header, header_size = _header(stream)
    dtype, shape, is_fortran = _parse(header)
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
        contents.scalars[name] = _as_text(data, dtype, header_size)
        return
    ref = replace(place, dtype=dtype, offset=place.offset + header_size, checksum=checksum)
    ref = replace(ref, shape=shape[::-1]).transposed() if is_fortran else replace(ref, shape=shape)
    contents.arrays[name] = ref


def _header(stream: IO[bytes]) -> tuple[bytes, int]:
    """The header's text, and the offset of the values."""
    opening = stream.read(len(_MAGIC) + 2)
    if not opening.startswith(_MAGIC) or opening[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise BadDataError("not a NumPy array: no known signature at offset 0")
    opening += stream.read(2 if opening[6] == 1 else 4)
    length = int.from_bytes(opening[8:], "little")
    header = stream.read(min(length, _MAX_HEADER_BYTES))
    if len(header) < length or not header.endswith(b"\n"):
        raise BadDataError("half written or damaged: the header at offset 8 has no end")
    return header, len(opening) + length


def _parse(header: bytes) -> tuple[str, tuple[int, ...], bool]:
    dtype, order, shape = (pattern.search(header) for pattern in (_DTYPE, _ORDER, _SHAPE))
    if not (dtype and order and shape):
        raise BadDataError("not plain numbers, or damaged: the header at offset 8")
    name, counts = dtype[1].decode(), tuple(map(int, re.findall(rb"\d+", shape[1])))
    if name[1] == "O":
        raise BadDataError(
            "pickled objects, which are never loaded: the header at offset 8 says so"
        )
    is_string = not counts and re.fullmatch(r"([<>]U|\|S)\d{1,7}", name)
    if name not in DTYPES and not is_string:
        raise BadDataError(f"not plain numbers: the header at offset 8 gives the type {name}")
    return name, counts, order[1] == b"True"


def _as_text(data: bytes, dtype: str, offset: int) -> str:
    if dtype in DTYPES:
        number = np.frombuffer(data, dtype)[0]
        return str(int(number) if dtype == "|b1" else number)
    encoding = {"<": "utf-32-le", ">": "utf-32-be", "|": "utf-8"}[dtype[0]]
    try:
        return data.decode(encoding).rstrip("\0")
    except UnicodeDecodeError as error:
        raise BadDataError(f"not Unicode: the string at offset {offset + error.start}") from None
