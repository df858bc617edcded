"""The interface that every audio codec implements."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from feeder._codecs.audio_info import AudioHeader, AudioInfo
from feeder._codecs.containers import Container
from feeder._core.arrays import Audio
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import ByteSource

_PREFETCH_BLOCK_BYTES = 1 << 18
_MIN_MARGIN_BYTES = 1 << 14


class Codec(NamedTuple):
    """The two functions that probe and decode one family of audio formats.

    Both get a source that holds exactly one audio file, and raise `BadDataError` if it is damaged.
    Either may return None, which leaves the file to libsndfile.
    """

    ids: Collection[bytes]
    """The values of `AudioHeader.codec` that `probe` gives. Such files later go to `decode`."""
    probe: Callable[[ByteSource, Container], AudioHeader | None]
    """Finds the sample rate, the channels and the exact length, once, at indexing."""
    decode: Callable[[ByteSource, AudioInfo, int, int, Stopwatch | None], Audio | None]
    """Takes a first frame and a count, and gives [up to count, channels] as int16 or float32."""


def prefetch(
    source: ByteSource, info: AudioInfo, start: int, stop: int, stopwatch: Stopwatch
) -> None:
    """Read roughly the bytes of frames [start, stop) into the page cache, and time it as "disk".

    A decoder that reads a path then does not wait, so disk time and decoding time stay apart.
    """
    first = source.size * start // info.frames
    last = source.size * stop // info.frames
    margin = min(max((last - first) // 4, _MIN_MARGIN_BYTES), _PREFETCH_BLOCK_BYTES)
    for offset in range(max(0, first - margin), last + margin, _PREFETCH_BLOCK_BYTES):
        source.read(offset, min(_PREFETCH_BLOCK_BYTES, last + margin - offset))
    stopwatch.lap("disk")
