"""Finds the cells of a Parquet column of audio, by walking its pages.

pyarrow does not say where a value lies, and it would read whole pages. Here an uncompressed page is
read only at its cells' headers, and a compressed one is decompressed a piece at a time.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from feeder._corpus.formats.parquet.cells import Cell, SourceFile, in_blocks, probe
from feeder._io import compressed
from feeder._io.compressed import CompressedBlock
from feeder._io.parquet_encodings import ByteReader
from feeder._io.source import BadDataError, ByteSource, MemorySource

# These numbers are from parquet.thrift: types of pages, and encodings.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _RLE, _DELTA_LENGTHS, _DELTA_PREFIXES = 0, 3, 6, 7
_DICTIONARY_INDICES = (2, 8)

_CODECS = {
    "UNCOMPRESSED": compressed.UNCOMPRESSED,
    "SNAPPY": compressed.SNAPPY,
    "ZSTD": compressed.ZSTD,
    "GZIP": compressed.GZIP,
    "BROTLI": compressed.BROTLI,
    "LZ4": compressed.LZ4_BLOCK,
    "LZ4_RAW": compressed.LZ4_BLOCK,
}
_STREAMED = {compressed.ZSTD: "zstd", compressed.GZIP: "gzip", compressed.BROTLI: "brotli"}

_SNAPPY_BLOCK = 1 << 16
_MAX_STORED_SNAPPY_BLOCK = 32 + _SNAPPY_BLOCK * 7 // 6  # the reference encoder's bound
_WINDOW_BYTES = 4 << 20

_Struct = dict[int, Any]
"""A Thrift struct's fields, by number."""


def column_cells(file: ByteSource, chunk: Any, max_level: int) -> Iterator[Cell | None]:
    """Yields the cell of each row of a column chunk, or None for a null."""
    if chunk.compression not in _CODECS:
        raise BadDataError(
            f"its compression is {chunk.compression}, which Feeder cannot read; "
            'write it again with compression="snappy"'
        )
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    reader, rows_left = ByteReader(file, start), chunk.num_values
    dictionary: list[Cell | None] = []
    while rows_left > 0:
        try:
            page = _Page(file, reader, _CODECS[chunk.compression], max_level)
            if page.type == _DICTIONARY_PAGE:
                dictionary = page.cells([])
            elif page.type in (_DATA_PAGE, _DATA_PAGE_V2):
                if (rows_left := rows_left - page.count) < 0:
                    raise ValueError
                yield from page.cells(dictionary)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
            raise BadDataError(f"an invalid page lies before offset {reader.position:,}") from None


class _Page:
    """One page of a column of byte arrays. Making it moves `reader` to the next page."""

    def __init__(self, file: ByteSource, reader: ByteReader, codec: int, max_level: int) -> None:
        header = _read_struct(reader)
        self.type, size, length = header[1], header[2], header[3]
        own = header.get(5) or header.get(7) or header.get(8) or {1: 0, 2: _PLAIN}
        self.count: int = own[1]
        self._file = file
        self._encoding = own[4 if self.type == _DATA_PAGE_V2 else 2]
        self._max_level = 0 if self.type == _DICTIONARY_PAGE else max_level
        self._levels: bytes | None = None
        """The definition levels, which only version 2 keeps outside the compressed bytes."""
        if self.type == _DICTIONARY_PAGE:
            self._encoding = _PLAIN
        elif self.type == _DATA_PAGE_V2:
            self._levels = reader.read(own[5])
            size, length = size - own[5], length - own[5]
            codec = codec if own.get(7, True) and size else compressed.UNCOMPRESSED
        elif self.type == _DATA_PAGE and max_level and own[3] != _RLE:
            raise ValueError
        end = reader.position + length
        if min(size, length, self.count) < 0 or max(size, self.count) >= 1 << 31 or end > file.size:
            raise ValueError
        if codec == compressed.SNAPPY and reader.varint() != size:
            raise ValueError
        self._block = CompressedBlock(codec, reader.position, end - reader.position, 0, size)
        reader.position = end

    def cells(self, dictionary: list[Cell | None]) -> list[Cell | None]:
        file, block = self._file, self._block
        if block.compression == compressed.UNCOMPRESSED:
            return self._read(_Values(file.slice(block.offset, block.length)), dictionary)
        if self._encoding in (_PLAIN, _DELTA_LENGTHS):
            if block.compression in _STREAMED:
                return self._read(_StreamedValues(file, block), dictionary)
            if block.compression == compressed.SNAPPY:
                try:
                    return self._read(_SnappyValues(file, block), dictionary)
                except _DependentBlocksError:
                    pass
        return self._read(_Values(MemorySource(compressed.decompress(file, block))), dictionary)

    def _read(self, values: "_Values", dictionary: list[Cell | None]) -> list[Cell | None]:
        is_present = np.ones(self.count, bool)
        if self._max_level:
            stored = values.read(values.integer(4)) if self._levels is None else self._levels
            levels = ByteReader(MemorySource(stored)).runs(self._max_level.bit_length(), self.count)
            is_present = levels == self._max_level
        count = int(is_present.sum())
        if not count:
            return [None] * self.count
        found: list[Any]
        if self._encoding in _DICTIONARY_INDICES:
            found = [dictionary[at] for at in values.runs(values.integer(1), count).tolist()]
        elif self._encoding == _DELTA_PREFIXES:
            found = self._prefixed_cells(values, count)
        else:
            found = self._whole_cells(values, count)
        if len(found) != count:
            raise ValueError
        cells = iter(found)
        return [next(cells) if present else None for present in is_present.tolist()]

    def _whole_cells(self, values: "_Values", count: int) -> list[Cell]:
        if self._encoding not in (_PLAIN, _DELTA_LENGTHS):
            raise ValueError
        is_plain = self._encoding == _PLAIN
        sizes = map(values.integer, repeat(4, count)) if is_plain else values.lengths(count)
        cells = list(map(values.cell, sizes))
        if self._block.compression != compressed.UNCOMPRESSED:
            return in_blocks(cells, self._block)
        return [cell._replace(offset=self._block.offset + cell.offset) for cell in cells]

    def _prefixed_cells(self, values: "_Values", count: int) -> list[Cell]:
        cells, offset = [], 0
        for value in values.prefixed_values(count):
            cells.append(Cell(offset, len(value), probe(MemorySource(value), 0, len(value))))
            offset += len(value)
        flags = compressed.PREFIXED
        if self._max_level and self._levels is None:
            flags |= compressed.HAS_LEVELS
        return in_blocks(cells, self._block._replace(compression=self._block.compression | flags))


class _Values(ByteReader):
    """Reads the values of a page that is not compressed, or no longer."""

    def cell(self, size: int) -> Cell:
        offset = self.position
        self.position += size
        if self.position > self._source.size:
            raise BadDataError("a value reaches past the end of its page")
        return Cell(offset, size, probe(self._source.slice(offset, size), 0, size))


class _StreamedValues(_Values):
    """Reads the values of a page while it is decompressed, so only one of them is in memory."""

    def __init__(self, file: ByteSource, block: CompressedBlock) -> None:
        self.position = 0
        self._block = block
        self._pieces = self._decompress(file.slice(block.offset, block.length))
        self._rest = memoryview(b"")

    def read(self, count: int) -> bytes:
        self.position += count
        parts = []
        while count > len(self._rest):
            parts.append(self._rest)
            count -= len(self._rest)
            if (piece := next(self._pieces, None)) is None:
                raise BadDataError("a value reaches past the end of its page")
            self._rest = piece
        parts.append(self._rest[:count])
        self._rest = self._rest[count:]
        return b"".join(parts)

    def cell(self, size: int) -> Cell:
        return Cell(self.position, size, probe(MemorySource(self.read(size)), 0, size))

    def _decompress(self, stored: ByteSource) -> Iterator[memoryview]:
        file = pa.BufferedInputStream(pa.PythonFile(SourceFile(stored), "r"), _WINDOW_BYTES)
        stream = pa.CompressedInputStream(file, _STREAMED[self._block.compression])
        for start in range(0, self._block.size, _WINDOW_BYTES):
            yield memoryview(stream.read(min(_WINDOW_BYTES, self._block.size - start)))


class _DependentBlocksError(Exception):
    """A Snappy stream cannot be cut at each 64 KiB, so it must be decompressed as a whole."""


class _SnappyValues(_StreamedValues):
    """Gives each cell the range from the Snappy block in which it begins to its own last byte.

    The usual encoders compress each 64 KiB by itself, but the format does not promise that. Since
    each block is decoded alone here, any that needs an earlier one is noticed.
    """

    def __init__(self, file: ByteSource, block: CompressedBlock) -> None:
        super().__init__(file, block)
        self._offsets: list[int] = []
        """Where each block so far begins in the file."""
        self._last = np.empty(0, np.uint8)
        """The compressed bytes of the latest one."""

    def cell(self, size: int) -> Cell:
        cell = super().cell(size)
        if not size:
            return cell._replace(block=self._block._replace(size=0))
        tail = np.empty((self.position - 1) % _SNAPPY_BLOCK + 1, np.uint8)
        end = self._offsets[-1] + compressed.load_snappy()(self._last, tail)[0]
        first = cell.offset // _SNAPPY_BLOCK
        offset, start = self._offsets[first], first * _SNAPPY_BLOCK
        block = CompressedBlock(
            compressed.SNAPPY, offset, end - offset, start, self.position - start
        )
        return cell._replace(block=block)

    def _decompress(self, stored: ByteSource) -> Iterator[memoryview]:
        window, window_end = np.empty(0, np.uint8), 0
        for start in range(0, self._block.size, _SNAPPY_BLOCK):
            if len(window) < _MAX_STORED_SNAPPY_BLOCK and window_end < stored.size:
                more = np.empty(min(_WINDOW_BYTES, stored.size - window_end), np.uint8)
                stored.read_into(more, window_end)
                window, window_end = np.concatenate([window, more]), window_end + len(more)
            out = np.empty(min(_SNAPPY_BLOCK, self._block.size - start), np.uint8)
            used, excess = compressed.load_snappy()(window, out)
            if used < 0 or excess:
                raise _DependentBlocksError
            self._offsets.append(self._block.offset + window_end - len(window))
            self._last, window = window[:used], window[used:]
            yield out.data


def _read_struct(reader: ByteReader) -> _Struct:
    """Reads a struct in Thrift's compact protocol, with the types that a page header has."""
    fields: _Struct = {}
    number = 0
    while byte := reader.integer(1):
        step, kind = divmod(byte, 16)
        number = number + step if step else reader.zigzag()
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            fields[number] = reader.zigzag()
        elif kind == 8:  # Statistics may hold whole values, so these are skipped.
            size = reader.varint()
            reader.position += size
        elif kind == 12:
            fields[number] = _read_struct(reader)
        else:
            raise ValueError
    return fields
