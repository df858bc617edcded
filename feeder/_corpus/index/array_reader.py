"""Any part of a clip's stored array, in one read. This is the daemon's hot path."""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from operator import mul
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.array_refs import BFLOAT16, DTYPES, stored_dtype, widen_bfloat16
from feeder._core.arrays import Arrays
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import PathColumn
from feeder._corpus.index.array_columns import ENCODINGS, INLINE, PLACE
from feeder._io.source import READ_ONLY, BadDataError, changed, read_into

_STORED = list(map(stored_dtype, DTYPES))
_WORTH_SKIPPING_BYTES = 16_384
_BFLOAT16 = DTYPES.index(BFLOAT16)


class ArrayFiles:
    """The files that hold an index's arrays, as they were when it was made."""

    def __init__(self, arrays: Arrays) -> None:
        self.paths = PathColumn(arrays, "array_files.")
        self._stamps = arrays["array_files.stamps"].reshape(-1).data

    def is_replaced(self, file: int) -> bool:
        """Whether the file has been removed or written again."""
        try:
            status = os.stat(self.paths[file])  # noqa: PTH116
        except FileNotFoundError:
            return True
        return [status.st_size, status.st_mtime_ns] != list(self._stamps[2 * file : 2 * file + 2])

    def fetch(
        self, file: int, offset: int, size: int, runs: int = 1, stride: int = 0
    ) -> NDArray[np.uint8]:
        """`runs` stretches of `size` bytes that lie `stride` apart, end to end."""
        raw = np.empty(runs * size, np.uint8)
        descriptor = os.open(self.paths[file], READ_ONLY)
        try:
            for run in range(runs):
                read_into(descriptor, raw[run * size : (run + 1) * size], offset + run * stride)
            # Afterwards, so that a write during the read is noticed too.
            status = os.fstat(descriptor)
        except BadDataError:
            raise changed("it is shorter") from None
        finally:
            os.close(descriptor)
        if status.st_size != self._stamps[2 * file]:
            raise changed(f"{status.st_size:,} bytes, not {self._stamps[2 * file]:,}")
        if status.st_mtime_ns != self._stamps[2 * file + 1]:
            raise changed("it was written again")
        return raw


class ArrayReader:
    """The arrays of one name, one for each clip, with time as the last axis."""

    def __init__(self, name: str, notes: Mapping[str, Any], arrays: Arrays, files: ArrayFiles):
        self.name = name
        self.dtype: np.dtype[Any] = np.dtype(notes["dtype"])
        """Holds the values of every clip, though `read` may give a narrower one."""
        self.inner_shape: tuple[int, ...] = tuple(notes["inner_shape"])
        """The axes before the last."""
        self.lengths: NDArray[np.int64] = arrays[f"arrays.{name}.lengths"]
        """The last axis of each clip's array, or -1 where the clip has none."""
        self.sample_rate: int | None = notes["sample_rate"]
        self.hop_length: int | None = notes["hop_length"]
        """With `sample_rate`: known if the array runs along the audio, and the corpus says how."""
        self.made_with: Mapping[str, float] = MappingProxyType(notes["made_with"])
        """The mel settings that the corpus states."""
        self._files = files
        self._lengths = self.lengths.data
        self._places = arrays[f"arrays.{name}.places"].data
        self._inline = arrays[f"arrays.{name}.inline"]
        self._last_indices = [count - 1 for count in self.inner_shape]

    def read(
        self, row: int, start: int = 0, stop: int | None = None, stopwatch: Stopwatch | None = None
    ) -> NDArray[Any]:
        """Frames [start, stop) of a clip. They may have any strides, and may be read-only."""
        length = self._lengths[row]
        if length < 0:
            raise DataError(f"Clip {row} of the corpus has no array `{self.name}`.")
        start, stop = int(start), length if stop is None else int(stop)
        if not 0 <= start <= stop <= length:
            raise IndexError(f"[{start}, {stop}) is outside `{self.name}`, of {length} frames")
        shape = (*self.inner_shape, stop - start)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        file, code, encoding, packed_at, packed_size, offset, step, *steps = PLACE.unpack_from(
            self._places, int(row) * PLACE.size
        )
        dtype = _STORED[code]
        offset += start * step
        run = (stop - start - 1) * step + dtype.itemsize
        size = sum(map(mul, self._last_indices, steps)) + run
        try:
            if file == INLINE:
                raw = self._inline[offset : offset + size]
            else:
                span: tuple[int, ...] = (packed_at, packed_size) if encoding else (offset, size)
                if not encoding and len(shape) == 2 and steps[0] - run > _WORTH_SKIPPING_BYTES:
                    # Band after band, with most of each outside the crop.
                    span, steps = (offset, run, shape[0], steps[0]), [run]
                raw = self._files.fetch(file, *span)
                if stopwatch:
                    stopwatch.lap("disk")
                if encoding:
                    raw = _decode(raw, encoding, offset, size)
                    if stopwatch:
                        stopwatch.lap("decoding")
        except (BadDataError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise DataError(
                f"Cannot read `{self.name}` from {self._files.paths[file]}, at offset "
                f"{packed_at if encoding else offset:,}: {cause}."
            ) from error
        values: NDArray[Any] = np.ndarray(shape, dtype, raw, 0, (*steps[: len(shape) - 1], step))
        if code == _BFLOAT16:
            return widen_bfloat16(values)
        return values if dtype.isnative else values.astype(dtype.newbyteorder("="))

    def is_replaced(self, row: int) -> bool:
        file = PLACE.unpack_from(self._places, int(row) * PLACE.size)[0]
        with suppress(OSError):
            return file != INLINE and self._files.is_replaced(file)
        return False

    def place(self, row: int) -> str:
        """Where a clip's array lies, for messages."""
        file, _, encoding, packed_at, _, offset, *_ = PLACE.unpack_from(
            self._places, int(row) * PLACE.size
        )
        if file == INLINE:
            return "the index"
        return f"{self._files.paths[file]}, at offset {packed_at if encoding else offset:,}"


def _decode(raw: NDArray[np.uint8], encoding: int, offset: int, size: int) -> NDArray[np.uint8]:
    try:
        if ENCODINGS[encoding] == "deflate":
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(raw.data, offset + size)
        else:
            data = str(raw.data, "utf-8").encode("latin-1")
    except (zlib.error, UnicodeError) as error:
        raise BadDataError(f"damaged ({error})") from None
    if len(data) < offset + size:
        raise BadDataError(f"damaged: it decodes to {len(data):,} of {offset + size:,} bytes")
    return np.frombuffer(data, np.uint8, size, offset).copy()  # which aligns the values
