"""Finds the offset of a zip member's data, which `zipfile` does not expose."""

import os
import struct
from typing import BinaryIO

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


def member_start(file: BinaryIO, header_offset: int) -> int | None:
    """The offset of the data after the member header at `header_offset`; None if there is none."""
    if not 0 <= header_offset < file.seek(0, os.SEEK_END):
        return None
    file.seek(header_offset)
    magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    return header_offset + _LOCAL_HEADER.size + int(sum(lengths)) if magic == ZIP_MAGIC else None
