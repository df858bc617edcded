"""Describes where a table's cell of audio lies in its file, and how it will be read."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from feeder._codecs.audio import probe_source
from feeder._codecs.audio_info import AudioHeader
from feeder._io.compressed import CACHED, CompressedBlock
from feeder._io.source import BadDataError, ByteSource, Stamp

MAX_AMPLIFICATION = 2.8
"""Blocks are cached if reading each cell by itself would decompress this many times its bytes."""

_MIN_READ_BYTES = 2048


class Cell(NamedTuple):
    """One audio file in a column."""

    offset: int
    """In the table's file, or else in the decompressed `block`, whose `start` is 0."""
    size: int
    header: AudioHeader | str
    """The audio's header, or the reason why it is unusable."""
    block: CompressedBlock | None = None


def probe(source: ByteSource, offset: int, size: int) -> AudioHeader | str:
    try:
        return AudioHeader._make(probe_source(source, offset, size)[: len(AudioHeader._fields)])
    except BadDataError as error:
        return str(error)


def in_blocks(cells: Sequence[Cell], whole: CompressedBlock) -> list[Cell]:
    """Makes the cells of one page readable, through the disk cache if they share too many bytes.

    Their offsets count from the start of `whole`. A cell may have a smaller block inside that.
    """
    blocks = [cell.block or whole for cell in cells]
    if sum(block.size for block in blocks) > MAX_AMPLIFICATION * sum(cell.size for cell in cells):
        cached = whole._replace(compression=whole.compression | CACHED)
        return [cell._replace(block=cached) for cell in cells]
    return [
        cell._replace(offset=cell.offset - block.start, block=block._replace(start=0))
        for cell, block in zip(cells, blocks, strict=True)
    ]


class BufferedSource(ByteSource):
    """Joins small reads, so that a cell's length and its audio's header take only one."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._stamp = source.stamp()
        self._offset, self._data = 0, b""

    @property
    def size(self) -> int:
        return self._stamp[0]

    def stamp(self) -> Stamp:
        return self._stamp

    def read(self, offset: int, count: int) -> bytes:
        if not self._offset <= offset <= offset + count <= self._offset + len(self._data):
            if count > _MIN_READ_BYTES:
                return self._source.read(offset, count)
            self._offset, self._data = offset, self._source.read(offset, _MIN_READ_BYTES)
        return self._data[offset - self._offset : offset - self._offset + count]

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        self._source.read_into(array, offset)


class SourceFile(io.RawIOBase):
    """A source as a file object for pyarrow, which reads no more than it is asked for."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, min(size, self._source.size - self._position))
        self._position += len(data)
        return data
