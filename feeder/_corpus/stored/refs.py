"""What a reader says of stored arrays: where each lies, and what holds for the whole corpus."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

AUDIO = "audio"
"""The array of this name is the samples of a clip that has no audio file."""
MEL = "mel"

BFLOAT16 = "bfloat16"
DTYPES = (
    *("|b1", "|i1", "|u1", BFLOAT16),
    *(f"{order}{kind}{size}" for order in "<>" for kind in "iuf" for size in (2, 4, 8)),
)
"""Indexes store a position in this tuple, so it may only grow at its end."""

MAX_ARRAY_BYTES = 1 << 32

Encoding = Literal["latin1", "deflate"]


class Packed(msgspec.Struct, frozen=True, array_like=True):
    """Bytes of a file that must be decoded as a whole."""

    encoding: Encoding
    """"latin1": UTF-8 text with one character for each byte. "deflate": as in a zip archive."""
    offset: int
    size: int


class ArrayRef(msgspec.Struct, frozen=True, array_like=True):
    """Where the values of one clip's array lie."""

    path: str
    """Absolute; empty where `data` holds the values."""
    dtype: str
    """One of `DTYPES`, which are spelt as `numpy.dtype.str` does."""
    shape: tuple[int, ...]
    """With time last."""
    offset: int = 0
    """Of the first value, in bytes: in the file, or in what `packed` decodes to."""
    strides: tuple[int, ...] | None = None
    """In bytes, none negative. By default, those of C order."""
    packed: Packed | None = None
    checksum: int = 0
    """Any 32 bits that depend on the values. With them, other values give another digest."""
    data: bytes = b""

    @classmethod
    def inline(cls, values: NDArray[Any]) -> "ArrayRef":
        """A few values, such as token ids, which the index itself will hold."""
        return cls("", values.dtype.str, values.shape, data=values.tobytes())

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == BFLOAT16 else int(self.dtype[2:])

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, stated or not."""
        if self.strides is not None:
            return self.strides
        size = self.itemsize
        return tuple(size * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def end(self) -> int:
        """The position after the last value."""
        if 0 in self.shape:
            return self.offset
        reach = sum((count - 1) * step for count, step in zip(self.shape, self.steps, strict=True))
        return self.offset + reach + self.itemsize

    def transposed(self) -> "ArrayRef":
        """The same values with the axes reversed, such as [D, T] of a stored [T, D]."""
        return msgspec.structs.replace(self, shape=self.shape[::-1], strides=self.steps[::-1])


class Timing(NamedTuple):
    """Frame `t` of an array belongs to sample `t * hop_length`, at `sample_rate`."""

    sample_rate: int
    hop_length: int


@dataclass
class Facts:
    """What holds for all clips. A reader may fill this in at any time before it ends."""

    sample_rate: int | None = None
    """Of clips that have no audio file, and state no rate of their own."""
    timing: dict[str, Timing] = field(default_factory=dict)
    """For each array that runs along the audio."""
    made_with: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each array, the mel settings that the corpus says it was made with."""
    symbols: list[str] | None = None
    """The symbol of each token id."""
    recipe: str | None = None
    """For `feeder init`, where the format alone does not tell."""
    repeats_audio: bool = False
    """Whether clips share audio by design, as texts in a list for inference share a voice."""


def stored_dtype(dtype: str) -> "np.dtype[Any]":
    return np.dtype("<u2" if dtype == BFLOAT16 else dtype)


def widen_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


def served_dtype(dtype: str) -> "np.dtype[Any]":
    """NumPy has no bfloat16, and torch takes only the machine's own byte order."""
    return np.dtype(np.float32) if dtype == BFLOAT16 else np.dtype(dtype).newbyteorder("=")
