"""The arrays that this package takes, and the checks that native code relies on."""

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Audio = NDArray[np.int16] | NDArray[np.float32]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

INT16_SCALE = 1 / 32768

_JOINED_SAMPLES = 65_536  # copying a longer clip holds the GIL longer than a call of its own does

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


def join_alike(clips: Sequence[Audio]) -> Iterator[tuple[slice, Audio]]:
    """Each run of short clips of one length and type: which they are, and they end to end.

    One native call then serves a batch of crops, where a call for each would pass the GIL around.
    """
    row = 0
    for (shape, dtype), group in itertools.groupby(clips, attrgetter("shape", "dtype")):
        alike = list(group)
        _is_int16(alike[0])
        if len(alike) > 1 and 0 < shape[0] <= _JOINED_SAMPLES:
            # Unlike np.concatenate, this does not let go of the GIL for each piece.
            joined = b"".join(map(np.ascontiguousarray, alike))  # type: ignore[arg-type]
            yield slice(row, row + len(alike)), np.frombuffer(joined, dtype)
        else:
            yield from ((slice(i, i + 1), clip) for i, clip in enumerate(alike, row))
        row += len(alike)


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
