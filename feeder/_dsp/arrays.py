"""The arrays that this package takes, and the checks that native code relies on."""

from collections.abc import Iterator
from itertools import pairwise
from operator import le
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Audio = NDArray[np.int16] | NDArray[np.float32]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Shorts = NDArray[np.int16]
Bytes = NDArray[np.uint8]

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


class Packed(NamedTuple):
    """Clips end to end, for one native call: a call for each would pass the GIL around."""

    samples: Audio
    edges: Ints  # clip i is samples[edges[i]:edges[i + 1]]
    rows: Ints  # where in the batch each clip goes

    @property
    def lengths(self) -> Ints:
        return self.edges[1:] - self.edges[:-1]

    def clips(self) -> Iterator[tuple[Audio, int]]:
        for (start, stop), row in zip(
            pairwise(self.edges.tolist()), self.rows.tolist(), strict=True
        ):
            yield self.samples[start:stop], row

    def spans(self, columns: Ints, out: Floats, inner: tuple[int, ...]) -> Ints:
        """What native code takes: each clip's start, stop, columns and row. All are checked."""
        spans = np.array([self.edges[:-1], self.edges[1:], columns, self.rows], np.int64)
        starts, stops, columns, rows = spans.tolist()
        check_row(out, (len(out), *inner), max(columns))
        fits = min(starts + rows) >= 0 and stops[-1] <= len(self.samples) and max(rows) < len(out)
        if not fits or not all(map(le, starts, stops)):
            raise ValueError(f"edges={self.edges}, rows={rows}: must lie in the samples and in out")
        return spans.T.ravel()


def single_span(samples: int, columns: int) -> Ints:
    return np.array((0, samples, columns, 0), np.int64)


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
