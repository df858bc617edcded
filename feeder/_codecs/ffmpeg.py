"""The codec that uses FFmpeg, through PyAV, for the containers that libsndfile does not know."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from typing import Any

import numpy as np

from feeder._codecs import containers, decoder, pcm
from feeder._codecs.audio_info import FFMPEG, SOUNDFILE, AudioHeader, AudioInfo, check_length
from feeder._codecs.containers import Container
from feeder._codecs.jobs import MIN_SEEK_SECONDS, PREROLL_SECONDS
from feeder._core.arrays import Audio
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import BadDataError, ByteSource, file_changed_error

CONTAINERS = ("mp4", "matroska", "aac", "asf", "amr")
"""These are also FFmpeg's own names for the formats."""

_SEEKABLE_CONTAINERS = ("mp4", "matroska")
_FIXED_BLOCK_CODECS = ("alac", "flac", "opus")
_MAX_TIME_ERROR = 0.0012  # Matroska rounds times to milliseconds.
_FIRST_BLOCKS = 3  # Of the blocks at the start, the last of these is not cut short.


def is_installed() -> bool:
    return find_spec("av") is not None


def probe(source: ByteSource, container: Container) -> AudioHeader:
    """Decode the whole file, because these containers state their length only roughly."""
    header = AudioHeader(FFMPEG, 0, 0, 0)
    with _open(source, container.name, Stopwatch()) as file:
        for block in file.decode(audio=0):
            found = block.sample_rate, len(block.layout.channels)
            if header.frames and found != (header.sample_rate, header.channels):
                raise BadDataError(
                    "its sample rate or channel count changes midway; convert it to FLAC"
                )
            header = AudioHeader(FFMPEG, *found, header.frames + block.samples)
            check_length(header.frames, header.sample_rate)
    return header


def decode(
    source: ByteSource, info: AudioInfo, start: int, frames: int, channel: int, stopwatch: Stopwatch
) -> Audio:
    """Decode mono samples of one file, like `decoder.decode`."""
    container = containers.identify(source).name
    if container not in CONTAINERS:  # it was replaced after indexing
        return decoder.decode(
            source, info._replace(codec=SOUNDFILE), start, frames, channel, stopwatch
        )
    samples = None
    if start > MIN_SEEK_SECONDS * info.sample_rate and container in _SEEKABLE_CONTAINERS:
        with _open(source, container, stopwatch) as file:
            samples = _seek_and_read(file, info, start, frames)
    if samples is None:
        with _open(source, container, stopwatch) as file:
            samples = _read(file.decode(audio=0), info, start, frames)
    if len(samples) < frames:
        raise decoder.too_short_error(len(samples), frames)
    return pcm.to_mono(samples, channel)


def _seek_and_read(file: Any, info: AudioInfo, start: int, frames: int) -> Audio | None:
    """Read a span far into the file, or return None if a seek may give wrong samples.

    Times are rounded, and may have gaps. But if all blocks are equally long, a time says which
    block it is. The times have no gaps if they give the file the length that the index has.
    """
    stream, rate = file.streams.audio[0], info.sample_rate
    first = list(islice(file.decode(stream), _FIRST_BLOCKS))
    codec = stream.codec_context
    is_aac = codec.name == "aac" and codec.profile == "LC"
    if not (is_aac or codec.name in _FIXED_BLOCK_CODECS) or not first or first[-1].time is None:
        return None
    known, known_position = first[-1], sum(block.samples for block in first[:-1])

    def read_from(frame: int, count: int) -> Audio | None:
        begin = frame - PREROLL_SECONDS * rate - _FIRST_BLOCKS * known.samples
        seconds = known.time + (begin - known_position) / rate
        file.seek(int(seconds / stream.time_base), stream=stream)
        blocks = file.decode(stream)
        # A decoder may cut the first block after a seek, as it does at the start.
        block = next(islice(blocks, _FIRST_BLOCKS - 1, None), None)
        if block is None or block.time is None or block.samples != known.samples:
            return None
        distance = (block.time - known.time) * rate
        whole_blocks = round(distance / known.samples) * known.samples
        skip = frame - (known_position + whole_blocks + block.samples)
        is_exact = abs(distance - whole_blocks) <= _MAX_TIME_ERROR * rate
        return _read(blocks, info, skip, count) if is_exact and skip >= 0 else None

    last = read_from(info.frames - 1, 2)
    samples = read_from(start, frames) if last is not None and len(last) == 1 else None
    # AAC can code a band as random noise, which depends on all noise before it. A seek does not
    # reset the generator, so a second read then gives other samples.
    if is_aac and samples is not None:
        again = read_from(start, frames)
        return samples if again is not None and np.array_equal(samples, again) else None
    return samples


def _read(blocks: Iterable[Any], info: AudioInfo, start: int, frames: int) -> Audio:
    """Return up to `frames` frames from `start` on, as [frames, channels]."""
    parts = [np.empty((0, info.channels), np.float32)]
    position = 0
    for block in blocks:
        if (block.sample_rate, len(block.layout.channels)) != (info.sample_rate, info.channels):
            raise file_changed_error("another sample rate or channel count")
        if position + block.samples > start:
            parts.append(_to_samples(block)[max(0, start - position) : start + frames - position])
        position += block.samples
        if position >= start + frames:
            break
    return np.concatenate(parts)


def _to_samples(block: Any) -> Audio:
    values = block.to_ndarray()
    values = values.T if block.format.is_planar else values.reshape(block.samples, -1)
    return pcm.to_float(values)


@contextmanager
def _open(source: ByteSource, container: str, stopwatch: Stopwatch) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise BadDataError(
            f"{container} audio needs the `codecs` extra: pip install 'speech-feeder[codecs]'"
        ) from None
    reader = _SourceFile(source, stopwatch)
    try:
        # If FFmpeg guessed the format, it would follow playlists, which name other files and hosts.
        with av.open(reader, "r", format=container, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadDataError("not audio: the file has no sound track")
            yield file
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadDataError(f"truncated or damaged audio ({reason})") from error
    finally:
        if reader.error:
            raise reader.error


class _SourceFile:
    """A `ByteSource` as a file object. It keeps a failed read's error, which PyAV may lose."""

    def __init__(self, source: ByteSource, stopwatch: Stopwatch) -> None:
        self._source = source
        self._stopwatch = stopwatch
        self._position = 0
        self.error: OSError | None = None

    def read(self, count: int) -> bytes:
        self._stopwatch.lap("decoding")
        try:
            data = self._source.read(self._position, count)
        except OSError as error:
            self.error, data = error, b""
        self._stopwatch.lap("disk")
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        # A damaged header can name any offset.
        position = offset + (0, self._position, self._source.size)[whence]
        self._position = min(max(position, 0), self._source.size)
        return self._position

    def tell(self) -> int:
        return self._position
