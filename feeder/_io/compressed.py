"""A byte source for data that lies in a compressed block of a file, such as a Parquet page."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from feeder._io.source import BadDataError, ByteSource, MemorySource, Prefetched, Stamp

# Snapshots store these numbers, so their values must never change.
SNAPPY, ZSTD, GZIP = 1, 2, 3


class CompressedBlock(NamedTuple):
    """A range of a file that can be decompressed by itself."""

    compression: int
    offset: int
    length: int
    start: int
    """The position of its first decompressed byte. A reader numbers those bytes as it likes, as
    long as no two of them in one file have the same position."""
    size: int
    """The number of bytes after decompression."""


class BlockSource(ByteSource):
    """The decompressed bytes of one block, at the positions from `block.start` on."""

    __slots__ = ("_block", "_data", "_file")

    def __init__(self, file: ByteSource, block: CompressedBlock) -> None:
        self._file = file
        self._block = block
        self._data: MemorySource | None = None

    @property
    def size(self) -> int:
        return self._block.start + self._block.size

    def stamp(self) -> Stamp:
        return self._file.stamp()

    def read(self, offset: int, count: int) -> bytes:
        return self._decompressed().read(offset - self._block.start, count)

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        self._decompressed().read_into(array, offset - self._block.start)

    def prefetch(self, offset: int, count: int) -> Prefetched | None:
        return self._file.prefetch(self._block.offset, self._block.length)

    def close(self) -> None:
        self._file.close()

    def _decompressed(self) -> MemorySource:
        if self._data is None:
            stored = self._file.read(self._block.offset, self._block.length)
            self._data = MemorySource(decompress(stored, self._block))
        return self._data


def decompress(stored: bytes, block: CompressedBlock) -> bytes:
    import cramjam

    functions = {
        SNAPPY: cramjam.snappy.decompress_raw,
        ZSTD: cramjam.zstd.decompress,
        GZIP: cramjam.gzip.decompress,
    }
    try:
        return bytes(functions[block.compression](stored))
    except cramjam.DecompressionError as error:
        raise BadDataError(f"damaged compressed data ({error})") from None
