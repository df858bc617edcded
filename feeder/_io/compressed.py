"""A byte source for data that lies in a compressed block of a file, such as a Parquet page.

A small block is decompressed at each read. A large one is decompressed once, into the disk cache.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Bytes
from feeder._core.errors import DataError
from feeder._core.once import once
from feeder._io import disk_cache
from feeder._io.parquet_encodings import ByteReader
from feeder._io.source import BadDataError, ByteSource, FileSource, MemorySource, Prefetched, Stamp

log = logging.getLogger("feeder")

# Snapshots store these numbers, so their values must never change.
SNAPPY, ZSTD, GZIP, BROTLI, LZ4_BLOCK, LZ4_FRAME, UNCOMPRESSED = range(1, 8)
CACHED = 16
"""A flag: the block holds many clips, so it is kept in the disk cache."""
PREFIXED = 32
"""A flag: the block decompresses to Parquet's DELTA_BYTE_ARRAY, whose values are its bytes."""
HAS_LEVELS = 64
"""A flag: those values come after Parquet's definition levels."""

INSTALL_HINT = "needs the `parquet` extra: pip install 'speech-feeder[parquet]'"

# A page may take hundreds of megabytes, so only one thread unpacks it, and few are in memory.
_UNPACKING_LOCKS = [threading.Lock() for _ in range(4)]
_LOCK_SECONDS = 20  # then go on without it, since its holder may hang on another corpus's file


class CompressedBlock(NamedTuple):
    """A range of a file that can be decompressed by itself."""

    compression: int
    """One of the codecs above, plus any of the flags."""
    offset: int
    length: int
    start: int
    """The position of its first decompressed byte. A reader numbers those bytes as it likes, as
    long as no two clips of one file have the same position."""
    size: int
    """The number of bytes after decompression. Snappy may stop there, before its stream ends."""


class BlockSource(ByteSource):
    """The decompressed bytes of one block, at the positions from `block.start` on."""

    __slots__ = ("_block", "_data", "_file", "_path")

    def __init__(self, file: ByteSource, path: str, block: CompressedBlock) -> None:
        self._file = file
        self._path = path
        self._block = block
        self._data: ByteSource | None = None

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
        if self._block.compression & CACHED and disk_cache.current().has(self._key()):
            return None
        return self._file.prefetch(self._block.offset, self._block.length)

    def close(self) -> None:
        self._file.close()
        if self._data is not None:
            self._data.close()

    def _decompressed(self) -> ByteSource:
        if self._data is None:
            is_cached = self._block.compression & CACHED
            self._data = self._open_cached() if is_cached else MemorySource(self._unpack())
        return self._data

    def _key(self) -> str:
        return f"block {self._path} {self._file.stamp()} {self._block.offset}"

    def _open_cached(self) -> ByteSource:
        cache, key = disk_cache.current(), self._key()

        def fill() -> Iterable[memoryview]:
            if cache.is_too_small:
                _warn_cache_is_full()
            return [self._unpack()]

        # Another process may evict the file before it is open.
        with suppress(FileNotFoundError):
            if not cache.has(key):
                lock = _UNPACKING_LOCKS[hash(key) % len(_UNPACKING_LOCKS)]
                with ExitStack() as stack:
                    if lock.acquire(timeout=_LOCK_SECONDS):
                        stack.callback(lock.release)
                    cache.get(key, fill)
            return FileSource(str(cache.get(key, fill)))
        return MemorySource(self._unpack())

    def _unpack(self) -> memoryview:
        data = decompress(self._file, self._block)
        if not self._block.compression & PREFIXED:
            return data
        reader = ByteReader(MemorySource(data))
        if self._block.compression & HAS_LEVELS:
            reader.read(reader.integer(4))
        return memoryview(b"".join(reader.prefixed_values(1 << 31)))


def decompress(file: ByteSource, block: CompressedBlock) -> memoryview:
    """Read and decompress a block, without holding the GIL. Its flags are ignored."""
    stored, codec = np.empty(block.length, np.uint8), block.compression % CACHED
    file.read_into(stored, block.offset)
    if codec == UNCOMPRESSED:
        return stored.data
    out = np.empty(block.size, np.uint8)
    if codec == SNAPPY:
        if load_snappy()(stored, out)[0] < 0:
            raise BadDataError("damaged compressed data (invalid Snappy)")
        return out.data
    try:
        import cramjam
    except ImportError:
        raise DataError(f"Reading compressed Parquet or Arrow {INSTALL_HINT}") from None
    functions: dict[int, Callable[..., int]] = {
        ZSTD: cramjam.zstd.decompress_into,
        GZIP: cramjam.gzip.decompress_into,
        BROTLI: cramjam.brotli.decompress_into,
        LZ4_BLOCK: lambda data, out: cramjam.lz4.decompress_block_into(data, out, len(out)),
        LZ4_FRAME: cramjam.lz4.decompress_into,
    }
    try:
        return out[: functions[codec](stored, out)].data
    except cramjam.DecompressionError as error:
        raise BadDataError(f"damaged compressed data ({error})") from None


@once
def load_snappy() -> Callable[[Bytes, Bytes], tuple[int, int]]:
    from feeder._io import snappy_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(snappy_kernel.decode)


@once
def _warn_cache_is_full() -> bool:
    log.warning(
        "The corpus's compressed pages do not fit into the disk cache, so a whole page is now "
        "decompressed for a single clip, which is very slow. Raise `[server] data_cache_mb` above "
        'the size of the audio, or write the files again with compression="snappy" or "none".'
    )
    return True
