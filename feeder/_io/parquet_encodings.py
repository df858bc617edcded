"""Decodes the integers in Parquet's pages: varints, runs and deltas.

The names are those of "Encodings" in Parquet's specification.
"""

from collections.abc import Iterator

import numpy as np

from feeder._core.arrays import Ints
from feeder._io.source import BadDataError, ByteSource

_MAX_WIDTH = 32


class ByteReader:
    """Reads a source from front to back. It raises `BadDataError` at the source's end."""

    def __init__(self, source: ByteSource, position: int = 0) -> None:
        self._source = source
        self.position = position

    def read(self, count: int) -> bytes:
        is_inside = 0 <= count <= self._source.size - self.position
        data = self._source.read(self.position, count) if is_inside else b""
        if len(data) != count:
            raise BadDataError("a value reaches past the end of its page")
        self.position += count
        return data

    def integer(self, size: int) -> int:
        return int.from_bytes(self.read(size), "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.read(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BadDataError("a number has no end")

    def zigzag(self) -> int:
        value = self.varint()
        return value >> 1 ^ -(value & 1)

    def runs(self, width: int, count: int) -> Ints:
        """Read `count` values of the RLE/bit-packing hybrid."""
        values, done = np.empty(count, np.int64), 0
        while done < count:
            length, is_packed = divmod(self.varint(), 2)
            rest = values[done:]
            if is_packed:
                length *= 8
                # Some writers do not fill the last group of eight.
                rest[:length] = self._packed(width, min(length, len(rest)))
            else:
                rest[:length] = self.integer((min(width, _MAX_WIDTH) + 7) // 8)
            done += length
        return values

    def lengths(self, limit: int) -> list[int]:
        """Read up to `limit` values of 32 bits in DELTA_BINARY_PACKED."""
        block, miniblocks, count, first = self.varint(), self.varint(), self.varint(), self.zigzag()
        if count > limit or not 0 < miniblocks <= block <= 1 << 20:
            raise BadDataError("a page has a wrong count of values")
        deltas = [first]
        while len(deltas) < count:
            least = self.zigzag()
            for width in self.read(miniblocks):
                if len(deltas) < count:
                    deltas += (least + x for x in self._packed(width, block // miniblocks).tolist())
        sums = np.cumsum([delta % 2**32 for delta in deltas[:count]], dtype=np.int64)
        return list(map(int, sums % 2**32))

    def prefixed_values(self, limit: int) -> Iterator[bytes]:
        """Read DELTA_BYTE_ARRAY, in which a value begins with a part of the one before it."""
        prefixes, suffixes = self.lengths(limit), self.lengths(limit)
        value = b""
        for prefix, suffix in zip(prefixes, suffixes, strict=False):
            value = value[:prefix] + self.read(suffix)
            yield value

    def _packed(self, width: int, count: int) -> Ints:
        if width > _MAX_WIDTH:
            raise BadDataError(f"a page has numbers of {width} bits")
        data = np.frombuffer(self.read((width * count + 7) // 8), np.uint8)
        bits = np.unpackbits(data, count=width * count, bitorder="little")
        values: Ints = bits.reshape(count, width) @ (1 << np.arange(width, dtype=np.int64))
        return values
