"""The arrays that this package takes, and the checks that native code relies on."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Bytes, Floats, Ints2D

INT16_SCALE = 1 / 32768

_INT16 = np.dtype(np.int16)
_FLOAT32 = np.dtype(np.float32)
_BYTE = np.dtype(np.uint8)


def to_float(audio: Audio) -> Floats:
    """The samples as aligned, contiguous float32 with full scale 1.0."""
    if _is_int16(audio):
        return np.multiply(audio, INT16_SCALE, dtype=np.float32)
    return np.require(audio, np.float32, ["C", "A"])


def to_bytes(audio: Audio) -> tuple[Bytes, bool]:
    """The samples' memory, and whether it holds int16: one compiled function reads both types."""
    is_int16 = _is_int16(audio)
    return np.ascontiguousarray(audio).view(_BYTE), is_int16


class PackedClips(NamedTuple):
    """Clips in one array, for one native call: a call for each would pass the GIL around."""

    samples: Audio
    spans: Ints2D  # for each clip: its start and stop in `samples`, and its row in the batch

    def clips(self) -> Iterator[tuple[Audio, int]]:
        return ((self.samples[start:stop], row) for start, stop, row in self.spans.tolist())

    def write_with(self, program: Callable[..., bool], *arguments: object) -> None:
        """Run a program that takes these clips first, and returns whether they fit its output."""
        spans = np.ascontiguousarray(self.spans, np.int64).reshape(-1, 3)
        if not program(*to_bytes(self.samples), spans, *arguments):
            raise ValueError(f"spans={spans.tolist()}: must lie in the samples and fit in out")


def alone(audio: Audio, row: int = 0) -> PackedClips:
    return PackedClips(audio, np.array([(0, audio.size, row)]))


def check_row(out: Floats, leading: tuple[int, ...], columns: int) -> None:
    """Refuse `out` unless it is writable, C-contiguous float32 [*leading, columns or more]."""
    shape, flags = out.shape, out.flags
    if not shape or shape[:-1] != leading or shape[-1] < columns or out.dtype != _FLOAT32:
        wanted = ", ".join([*map(str, leading), f"{columns} or more"])
        raise ValueError(f"out={_describe(out)}: must be float32 [{wanted}]")
    if not (flags.c_contiguous and flags.writeable):
        raise ValueError(f"out={_describe(out)}: must be C-contiguous and writable")


def _is_int16(audio: Audio) -> bool:
    is_int16: bool = audio.dtype == _INT16
    if audio.ndim != 1 or not (is_int16 or audio.dtype == _FLOAT32):
        raise ValueError(f"audio={_describe(audio)}: must be 1-D, and int16 or float32")
    return is_int16


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} {list(array.shape)}"
