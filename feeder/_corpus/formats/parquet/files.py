"""Reads Parquet and Arrow files in batches of rows, without loading their audio."""

import io
import struct
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feeder._corpus.formats.parquet.cells import BufferedSource, Cell, SourceFile, in_blocks, probe
from feeder._corpus.formats.parquet.pages import column_cells
from feeder._io import compressed
from feeder._io.source import BadDataError, ByteSource, MemorySource

_BATCH_ROWS = 1024
_ARROW_MAGIC = b"ARROW1\0\0"
_CONTINUATION = b"\xff" * 4
_RECORD_BATCH = 3
_ARROW_CODECS = (compressed.LZ4_FRAME, compressed.ZSTD)


class Batch(NamedTuple):
    """Consecutive rows of a table."""

    columns: dict[str, Any]
    """A pyarrow array for each column that was asked for."""
    cells: Sequence[Cell | None]
    """The audio of each row. It is None for a null, and if no column of audio was named."""


def open_table(source: ByteSource) -> "ParquetTable | ArrowTable":
    file = BufferedSource(source)
    head = file.read(0, 64)
    if head.startswith(b"PAR1"):
        if file.read(file.size - 4, 4) != b"PAR1":
            raise BadDataError(
                "truncated: the Parquet file has no footer; copy or download it again"
            )
        return ParquetTable(file)
    if head.startswith((_ARROW_MAGIC, _CONTINUATION)):
        return ArrowTable(file, len(_ARROW_MAGIC) * head.startswith(_ARROW_MAGIC))
    if head.startswith(b"version https://git-lfs"):
        raise BadDataError("not a table but a Git LFS pointer; run `git lfs pull`")
    raise BadDataError(f"neither Parquet nor Arrow: it begins with {head[:16]!r}")


def flatten(table: Any) -> dict[str, Any]:
    """Gives the arrays of a table or a batch by name, with names like "audio.path" in structs."""
    columns = {}
    pending = list(zip(table.schema.names, table.columns, strict=True))
    while pending:
        name, array = pending.pop(0)
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if pa.types.is_struct(array.type):
            names = [f"{name}.{field.name}" for field in array.type]
            pending[:0] = zip(names, array.flatten(), strict=True)
        else:
            columns[name] = array
    return columns


class ParquetTable:
    def __init__(self, file: ByteSource) -> None:
        self._file = file
        # With `pre_buffer`, the neighbouring columns of a row group take only one read.
        self._parquet = pq.ParquetFile(pa.PythonFile(SourceFile(file), "r"), pre_buffer=True)
        self.schema = self._parquet.schema_arrow

    def batches(self, names: Sequence[str], audio: str | None) -> Iterator[Batch]:
        parquet, metadata = self._parquet, self._parquet.metadata
        paths = [parquet.schema.column(at).path for at in range(metadata.num_columns)]
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            cells: Iterator[Cell | None] = iter(())
            if audio:
                at = paths.index(audio)
                level = parquet.schema.column(at).max_definition_level
                cells = column_cells(self._file, group.column(at), level)
            for batch in parquet.iter_batches(_BATCH_ROWS, [number], names, use_threads=False):
                own = list(islice(cells, len(batch))) if audio else [None] * len(batch)
                if len(own) < len(batch):
                    raise BadDataError("its columns differ in their numbers of rows")
                yield Batch(flatten(batch), own)


class ArrowTable:
    """An Arrow IPC stream, or an IPC file, which holds such a stream after its first bytes."""

    def __init__(self, file: ByteSource, start: int) -> None:
        self._file = file
        self._messages = _ArrowMessages(file, start)
        self._reader = pa.ipc.open_stream(pa.PythonFile(self._messages, "r"))
        self.schema = self._reader.schema

    def batches(self, names: Sequence[str], audio: str | None) -> Iterator[Batch]:
        if audio:
            self._messages.audio_buffer = _data_buffer_number(self.schema, audio)
        for batch in self._reader:
            columns = flatten(batch)
            for name in filter(None, [*names, audio]):
                columns[name].validate(full=True)
            cells = self._cells(columns[audio]) if audio else [None] * len(batch)
            for start in range(0, len(batch), _BATCH_ROWS):
                rows = slice(start, start + _BATCH_ROWS)
                yield Batch({name: columns[name][rows] for name in names}, cells[rows])

    def _cells(self, array: Any) -> list[Cell | None]:
        _, offsets, data = array.buffers()
        dtype = np.int64 if pa.types.is_large_binary(array.type) else np.int32
        edges = np.frombuffer(offsets, dtype)[array.offset :][: len(array) + 1].tolist()
        block = self._messages.audio_block
        is_stored = block.compression == compressed.UNCOMPRESSED
        source = self._file if is_stored else MemorySource(memoryview(data))
        origin = block.offset * is_stored
        cells = [
            Cell(origin + start, stop - start, probe(source, origin + start, stop - start))
            for start, stop in pairwise(edges)
        ]
        cells = cells if is_stored else in_blocks(cells, block)
        is_valid = array.is_valid().to_pylist()
        return [cell if valid else None for cell, valid in zip(cells, is_valid, strict=True)]


class _ArrowMessages(io.RawIOBase):
    """An IPC stream as a file for pyarrow, with zeros in place of uncompressed audio.

    Those zeros are never touched, so they take no memory.
    """

    def __init__(self, file: ByteSource, position: int) -> None:
        self.audio_buffer: int | None = None
        """The number of the buffer that holds the audio in each record batch."""
        self.audio_block = compressed.CompressedBlock(compressed.UNCOMPRESSED, 0, 0, 0, 0)
        """Where that buffer of the latest batch lies."""
        self._file = file
        self._position = position
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> memoryview:
        if size and not self._rest and self._position < self._file.size:
            try:
                self._rest = self._next_message()
            except (struct.error, IndexError):
                raise BadDataError(
                    f"an invalid message lies at offset {self._position:,}"
                ) from None
        data, self._rest = self._rest[:size], self._rest[size:]
        return data

    def _next_message(self) -> memoryview:
        file, start = self._file, self._position
        marker, size = struct.unpack("<4sI", file.read(start, 8))
        if marker != _CONTINUATION:
            raise IndexError
        self._check_end(start + 8 + size)
        head = file.read(start, 8 + size)
        if not size:
            return memoryview(head)
        message = _FlatTable(head, 8)
        end = len(head) + message.scalar(3, "<Q")
        self._check_end(start + end)
        out = np.zeros(end, np.uint8)
        skipped = end, end
        if self.audio_buffer is not None and message.scalar(1, "B") == _RECORD_BATCH:
            block = self.audio_block = self._locate(message.table(2), start + len(head))
            if block.offset + block.length > start + end:
                raise IndexError
            if message.table(2).position(3) is None:
                skipped = block.offset - start, block.offset + block.length - start
        out[: len(head)] = np.frombuffer(head, np.uint8)
        for first, stop in ((len(head), skipped[0]), (skipped[1], end)):
            if stop > first:
                file.read_into(out[first:stop], start + first)
        self._position += end
        return out.data

    def _locate(self, batch: "_FlatTable", body: int) -> compressed.CompressedBlock:
        assert self.audio_buffer is not None
        offset, length = batch.pair(2, self.audio_buffer)
        offset, size, codec = body + offset, length, compressed.UNCOMPRESSED
        if length and batch.position(3) is not None:
            (size,) = struct.unpack("<q", self._file.read(offset, 8))
            offset, length = offset + 8, length - 8
            if size >= 0:  # -1 marks a buffer that was left uncompressed
                codec = _ARROW_CODECS[batch.table(3).scalar(0, "B")]
        return compressed.CompressedBlock(codec, offset, length, 0, size)

    def _check_end(self, end: int) -> None:
        if end > self._file.size:
            raise BadDataError(
                f"truncated: it holds {self._file.size:,} of at least {end:,} bytes; "
                "copy or download it again"
            )


class _FlatTable:
    """A FlatBuffers table. Fields are numbered as in Arrow's Message.fbs."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._unpack("<I", pointer)
        self._fields = self._start - self._unpack("<i", self._start)

    def position(self, field: int) -> int | None:
        slot = 4 + 2 * field
        offset = slot < self._unpack("<H", self._fields) and self._unpack("<H", self._fields + slot)
        return self._start + offset if offset else None

    def scalar(self, field: int, format: str) -> int:
        position = self.position(field)
        return self._unpack(format, position) if position else 0

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self._data, self.position(field) or len(self._data))

    def pair(self, field: int, number: int) -> tuple[int, int]:
        """An item of a vector of structs with two 64-bit numbers."""
        pointer = self.position(field) or len(self._data)
        start = pointer + self._unpack("<I", pointer) + 4 + 16 * number
        return self._unpack("<Q", start), self._unpack("<Q", start + 8)

    def _unpack(self, format: str, position: int) -> int:
        return int(struct.unpack_from(format, self._data, position)[0])


def _data_buffer_number(schema: Any, column: str) -> int:
    """Counts the buffers of a record batch before the one with a binary column's bytes."""
    count = 0
    pending = [(field.name, field.type) for field in schema]
    while True:
        name, kind = pending.pop(0)
        kind = getattr(kind, "storage_type", kind)
        if str(kind).endswith("_view") or (name == column and pa.types.is_dictionary(kind)):
            raise BadDataError(
                f"`{name}` has the type {kind}, with which Feeder cannot find the audio in an "
                "Arrow file; save the table as Parquet"
            )
        if name == column:
            return count + 2
        count += 0 if pa.types.is_null(kind) else kind.num_buffers
        children = map(kind.field, range(kind.num_fields))
        pending[:0] = [(f"{name}.{field.name}", field.type) for field in children]
