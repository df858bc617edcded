"""The arrays that the DSP functions take, and the checks that the kernels rely on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Bytes, Floats, Ints, Ints2D, Mask

INT16_SCALE = 1 / 32768
MAX_LANES = 16  # The widest SIMD register holds this many floats, and so does a cache line.

_INT16 = np.dtype(np.int16)
_FLOAT32 = np.dtype(np.float32)
_BYTE = np.dtype(np.uint8)


class PackedClips(NamedTuple):
    """The samples of several audio clips in one array, with the start and stop of each.

    One native call can process them all. A call for each clip would release and take the GIL each
    time.
    """

    samples: Audio
    spans: Ints2D  # [clips, 3]: each clip's start and stop in `samples`, and its batch row

    @property
    def rows(self) -> Ints:
        return self.spans[:, 2]

    @property
    def lengths(self) -> Ints:
        return self.spans[:, 1] - self.spans[:, 0]

    def select(self, keep: Mask) -> "PackedClips":
        return PackedClips(self.samples, self.spans[keep])

    def with_rows(self, rows: Ints) -> "PackedClips":
        spans = self.spans.copy()
        spans[:, 2] = rows
        return PackedClips(self.samples, spans)

    def empty_like(self, lengths: Ints, scratch: "Scratch", slack: int = 0) -> "PackedClips":
        """Allocate float32 clips of these lengths for the same rows, and `slack` samples more."""
        spans = self.spans.copy()
        spans[:, 1] = ends = lengths.cumsum()
        spans[:, 0] = ends - lengths
        return PackedClips(scratch.floats(ends.item(-1) + slack), spans)

    def clips(self) -> Iterator[tuple[Audio, int]]:
        """Yield each clip's samples and its row in the batch."""
        return ((self.samples[start:stop], row) for start, stop, row in self.spans.tolist())

    def run_kernel(self, kernel: Callable[..., bool], *arguments: object) -> None:
        """Call a kernel that takes these clips first and returns whether they fit its output."""
        spans = np.ascontiguousarray(self.spans, np.int64).reshape(-1, 3)
        if not kernel(*to_bytes(self.samples), spans, *arguments):
            raise ValueError(f"spans={spans.tolist()}: must lie in the samples and fit in out")


class Scratch:
    """A bump allocator for short-lived arrays. It reuses its memory after each `reset`.

    Fresh memory would cost a page fault for every 4 KB. What does not fit comes from NumPy.
    """

    def __init__(self, nbytes: int) -> None:
        self._memory = aligned_zeros(nbytes // 4).view(_BYTE)
        self._used = 0

    def bytes(self, count: int) -> Bytes:
        start = self._used
        if start + count > len(self._memory):
            return np.empty(count, _BYTE)
        self._used += count + -count % (4 * MAX_LANES)
        return self._memory[start : start + count]

    def floats(self, count: int) -> Floats:
        return self.bytes(4 * count).view(_FLOAT32)

    def reset(self) -> None:
        self._used = 0


def pack_clip(audio: Audio, row: int = 0) -> PackedClips:
    return PackedClips(audio, np.array([(0, audio.size, row)]))


def to_float(audio: Audio) -> Floats:
    """Return the samples as aligned, contiguous float32 with full scale 1.0."""
    if _is_int16(audio):
        return np.multiply(audio, INT16_SCALE, dtype=np.float32)
    return np.require(audio, np.float32, ["C", "A"])


def to_bytes(audio: Audio) -> tuple[Bytes, bool]:
    """Return the samples as bytes, and whether they are int16. One kernel reads both types."""
    is_int16 = _is_int16(audio)
    return np.ascontiguousarray(audio).view(_BYTE), is_int16


def check_row(out: Floats, leading: tuple[int, ...], columns: int) -> None:
    """Raise unless `out` is writable, C-contiguous float32 [*leading, columns or more]."""
    shape, flags = out.shape, out.flags
    if not shape or shape[:-1] != leading or shape[-1] < columns or out.dtype != _FLOAT32:
        wanted = ", ".join([*map(str, leading), f"{columns} or more"])
        raise ValueError(f"out={_describe(out)}: must be float32 [{wanted}]")
    if not (flags.c_contiguous and flags.writeable):
        raise ValueError(f"out={_describe(out)}: must be C-contiguous and writable")


def aligned_zeros(size: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector lies across two lines."""
    memory = np.zeros(size + MAX_LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % MAX_LANES
    return memory[start : start + size]


NO_SCRATCH = Scratch(0)
"""For arrays that must stay valid. Threads may share it."""


def _is_int16(audio: Audio) -> bool:
    is_int16: bool = audio.dtype == _INT16
    if audio.ndim != 1 or not (is_int16 or audio.dtype == _FLOAT32):
        raise ValueError(f"audio={_describe(audio)}: must be 1-D, and int16 or float32")
    return is_int16


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} {list(array.shape)}"
