"""Reads any range of frames of a clip's array from its file. This is the daemon's hot path."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from operator import mul
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import BFLOAT16, DTYPES, stored_dtype, widen_bfloat16
from feeder._core.arrays import Arrays, Ints
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import PathColumn
from feeder._corpus.index.array_columns import (
    ARRAY_LOCATION_DTYPE,
    ENCODINGS,
    INLINE,
    PACKED_ARRAY_LOCATION,
)
from feeder._io.failures import read_error
from feeder._io.remote import is_url
from feeder._io.source import (
    BadDataError,
    ByteSource,
    Prefetched,
    file_changed_error,
    open_source,
    stat_file,
)

_STORED_DTYPES = list(map(stored_dtype, DTYPES))
_MIN_GAP_BYTES = 16_384  # a smaller gap is cheaper to read than to skip
_BFLOAT16_CODE = DTYPES.index(BFLOAT16)


class ArrayReader:
    """Reads one named array, such as "mel", for any clip of a corpus. Time is the last axis."""

    def __init__(self, name: str, metadata: Mapping[str, Any], arrays: Arrays, files: "ArrayFiles"):
        self.name = name
        self.dtype: np.dtype[Any] = np.dtype(metadata["dtype"])
        """A dtype that can hold the values of every clip. `read` may give a narrower one."""
        self.inner_shape: tuple[int, ...] = tuple(metadata["inner_shape"])
        """The axes before the last."""
        self.lengths: NDArray[np.int64] = arrays[f"arrays.{name}.lengths"]
        """The number of frames in each clip's array, or -1 where the clip has none."""
        self.sample_rate: int | None = metadata["sample_rate"]
        self.hop_length: int | None = metadata["hop_length"]
        """This and `sample_rate` are known if the corpus says how the frames align with audio."""
        self.made_with: Mapping[str, float] = MappingProxyType(metadata["made_with"])
        """The mel settings that the corpus states."""
        self.digest: str | None = metadata.get("digest")
        """Only an array that is attached to audio has one. The index's digest covers the others."""
        self._files = files
        self._lengths = self.lengths.data
        self._locations = arrays[f"arrays.{name}.places"].data
        self._records = np.frombuffer(self._locations, ARRAY_LOCATION_DTYPE)
        self._inline = arrays[f"arrays.{name}.inline"]
        self._last_indices = [count - 1 for count in self.inner_shape]

    def read(
        self, row: int, start: int = 0, stop: int | None = None, stopwatch: Stopwatch | None = None
    ) -> NDArray[Any]:
        """Read frames [start, stop) of a clip. The result may have any strides, or be read-only."""
        length = self._lengths[row]
        if length < 0:
            raise DataError(f"Clip {row} of the corpus has no array `{self.name}`.")
        start, stop = int(start), length if stop is None else int(stop)
        if not 0 <= start <= stop <= length:
            raise IndexError(f"[{start}, {stop}) is outside `{self.name}`, of {length} frames")
        shape = (*self.inner_shape, stop - start)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        file, dtype_code, encoding, packed_offset, packed_size, offset, stride, *inner_strides = (
            PACKED_ARRAY_LOCATION.unpack_from(
                self._locations, int(row) * PACKED_ARRAY_LOCATION.size
            )
        )
        dtype = _STORED_DTYPES[dtype_code]
        offset += start * stride
        band_bytes = (stop - start - 1) * stride + dtype.itemsize
        size = sum(map(mul, self._last_indices, inner_strides)) + band_bytes
        try:
            if file == INLINE:
                raw = self._inline[offset : offset + size]
            else:
                span: tuple[int, ...] = (packed_offset, packed_size) if encoding else (offset, size)
                extent = self._extent(row)[1] if self._files.paths.is_remote else None
                # In an object store, each band would cost a request.
                if (
                    not (encoding or extent)
                    and len(shape) == 2
                    and inner_strides[0] - band_bytes > _MIN_GAP_BYTES
                ):
                    # The bands are stored one after another. Read only the crop from each.
                    span, inner_strides = (
                        (offset, band_bytes, shape[0], inner_strides[0]),
                        [band_bytes],
                    )
                raw = self._files.read(file, *span, extent=extent)
                if stopwatch:
                    stopwatch.lap("disk")
                if encoding:
                    raw = _decode(raw, encoding, offset, size)
                    if stopwatch:
                        stopwatch.lap("decoding")
        except (BadDataError, OSError) as error:
            raise read_error(f"`{self.name}` from {self.describe_location(row)}", error) from error
        values: NDArray[Any] = np.ndarray(
            shape, dtype, raw, 0, (*inner_strides[: len(shape) - 1], stride)
        )
        if dtype_code == _BFLOAT16_CODE:
            return widen_bfloat16(values)
        return values if dtype.isnative else values.astype(dtype.newbyteorder("="))

    @cached_property
    def is_inline(self) -> bool:
        """Whether the index itself holds the values of every clip, as it does for token lists."""
        files, codes = self._records["file"], self._records["dtype"]
        return bool(len(self._inline) and ((files == INLINE) & (codes != _BFLOAT16_CODE)).all())

    def read_inline(self, rows: Ints) -> Iterator[NDArray[Any]]:
        """Yield read-only views of many clips' arrays, much faster than `read` would."""
        records, inner, inline = self._records[rows], self.inner_shape, self._inline
        strides = np.column_stack([records["inner_strides"][:, : len(inner)], records["stride"]])
        columns = self.lengths[rows], records["dtype"], records["offset"], strides
        for length, code, offset, own in zip(*(each.tolist() for each in columns), strict=True):
            yield np.ndarray((*inner, length), _STORED_DTYPES[code], inline, offset, own)

    def prefetch(self, row: int) -> Prefetched | None:
        """Start to fetch all of a clip's array, if it is in an object store."""
        if self._lengths[row] <= 0:
            return None
        file, extent = self._extent(row)
        if file == INLINE:
            return None
        with closing(self._files.open(file, extent)) as source:
            return source.prefetch(*extent)

    def is_replaced(self, row: int) -> bool:
        """Whether the file with a clip's array has been removed or rewritten."""
        file = PACKED_ARRAY_LOCATION.unpack_from(
            self._locations, int(row) * PACKED_ARRAY_LOCATION.size
        )[0]
        with suppress(OSError):
            return file != INLINE and self._files.is_replaced(file)
        return False

    def describe_location(self, row: int) -> str:
        """Describe where a clip's array is stored, for messages."""
        file, _, encoding, packed_offset, _, offset, *_ = PACKED_ARRAY_LOCATION.unpack_from(
            self._locations, int(row) * PACKED_ARRAY_LOCATION.size
        )
        if file == INLINE:
            return "the index"
        return f"{self._files.paths[file]}, at offset {packed_offset if encoding else offset:,}"

    def _extent(self, row: int) -> tuple[int, tuple[int, int]]:
        """The file of a clip's array, and the offset and the length of all its bytes there."""
        file, dtype_code, encoding, packed_offset, packed_size, offset, stride, *inner_strides = (
            PACKED_ARRAY_LOCATION.unpack_from(
                self._locations, int(row) * PACKED_ARRAY_LOCATION.size
            )
        )
        if encoding:
            return file, (packed_offset, packed_size)
        size = sum(map(mul, self._last_indices, inner_strides)) + (self._lengths[row] - 1) * stride
        return file, (offset, size + _STORED_DTYPES[dtype_code].itemsize)


class ArrayFiles:
    """The files that hold an index's arrays, with the size and time that each had at indexing."""

    def __init__(self, arrays: Arrays) -> None:
        self.paths = PathColumn(arrays, "array_files.")
        self._stamps = arrays["array_files.stamps"].reshape(-1).data

    def is_replaced(self, file: int) -> bool:
        """Whether the file has been removed or rewritten."""
        try:
            return stat_file(self.paths[file]).stamp != tuple(self._stamps[2 * file : 2 * file + 2])
        except FileNotFoundError:
            return True

    def open(self, file: int, extent: tuple[int, int] | None) -> ByteSource:
        stamp = self._stamps[2 * file], self._stamps[2 * file + 1]
        return open_source(self.paths[file], stamp, extent)

    def read(
        self,
        file: int,
        offset: int,
        size: int,
        count: int = 1,
        stride: int = 0,
        *,
        extent: tuple[int, int] | None = None,
    ) -> NDArray[np.uint8]:
        """Read `count` ranges of `size` bytes that start `stride` apart, and join them."""
        raw = np.empty(count * size, np.uint8)
        source = self.open(file, extent)
        try:
            for i in range(count):
                source.read_into(raw[i * size : (i + 1) * size], offset + i * stride)
            # The check comes last, so that it also notices a write during the read.
            file_size, modified_ns = source.stamp()
        except BadDataError:
            if is_url(self.paths[file]):
                raise  # it says what has changed
            raise file_changed_error("it is shorter") from None
        finally:
            source.close()
        if file_size != self._stamps[2 * file]:
            raise file_changed_error(f"{file_size:,} bytes, not {self._stamps[2 * file]:,}")
        if modified_ns != self._stamps[2 * file + 1]:
            raise file_changed_error("it was written again")
        return raw


def _decode(raw: NDArray[np.uint8], encoding: int, offset: int, size: int) -> NDArray[np.uint8]:
    """Decode an `EncodedSpan`, and return `size` bytes at `offset` of the result."""
    try:
        if ENCODINGS[encoding] == "deflate":
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw.data, offset + size)
        else:
            data = str(raw.data, "utf-8").encode("latin-1")
    except (zlib.error, UnicodeError) as error:
        raise BadDataError(f"damaged ({error})") from None
    if len(data) < offset + size:
        raise BadDataError(f"damaged: it decodes to {len(data):,} of {offset + size:,} bytes")
    return np.frombuffer(data, np.uint8, size, offset).copy()  # the copy aligns the values
