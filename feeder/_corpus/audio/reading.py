"""Mono samples from a file of known layout. This is the daemon's hot path."""

import os

import numpy as np

from feeder._corpus.audio import containers, ffmpeg, flac, mp3, pcm, sndfile, wav
from feeder._corpus.audio.files import READ_ONLY, Extent, read_into, spilled
from feeder._corpus.audio.layout import (
    BARE_MP3,
    DECODED,
    FFMPEG,
    MAX_SAMPLES_PER_READ,
    SOUNDFILE,
    Layout,
    Samples,
    Unreadable,
    changed,
)
from feeder._corpus.audio.probing import probe
from feeder._errors import DataError
from feeder._stopwatch import Stopwatch

_INT16 = np.dtype("<i2")
_FETCH_BYTES, _LEAST_MARGIN = 1 << 18, 1 << 14


def read(
    path: str,
    layout: Layout,
    start: int,
    frames: int,
    channel: int = -1,
    stopwatch: Stopwatch | None = None,
) -> Samples:
    """Exactly `frames` samples of a channel, or of their mean. Raises `Unreadable` or `OSError`."""
    codec, _, channels, _, header, offset, length, size, modified = layout
    if frames * channels > MAX_SAMPLES_PER_READ:
        raise Unreadable(
            f"too long to read at once: {frames * channels:,} samples, where the limit is "
            f"{MAX_SAMPLES_PER_READ:,}; cut it into shorter clips"
        )
    descriptor = os.open(path, READ_ONLY)
    try:
        status = os.fstat(descriptor)
        if status.st_size != size:
            raise changed(f"{status.st_size:,} bytes, not {size:,}")
        if codec in DECODED:
            extent = Extent(path, descriptor, size, offset, length)
            samples = _decode(extent, layout, start, frames, stopwatch)
        else:
            if status.st_mtime_ns != modified:
                _check_header(Extent(path, descriptor, size, offset, length), layout)
            if codec == pcm.INT16 and channels == 1:
                samples = np.empty(frames, _INT16)
                read_into(descriptor, samples, offset + header + 2 * start)
                if stopwatch:
                    stopwatch.lap("disk")
                return samples
            raw = pcm.fetch(descriptor, layout, start, frames)
            if stopwatch:
                stopwatch.lap("disk")
            samples = pcm.convert(raw, layout)
    finally:
        os.close(descriptor)
    samples = _to_mono(samples, channel)
    if samples.dtype.kind == "f":
        pcm.check_finite(samples)
    if stopwatch:
        stopwatch.lap("decoding")
    return samples


def decode_audio(data: bytes) -> tuple[Samples, int]:
    """The mono samples and the sample rate of an audio file's bytes."""
    try:
        with spilled(data) as path:
            layout = probe(path)
            return read(path, layout, 0, layout.frames), layout.sample_rate
    except (Unreadable, OSError) as error:
        raise DataError(f"Cannot use the audio that was sent: {error}.") from error


def _check_header(extent: Extent, layout: Layout) -> None:
    """A file that was only touched or copied is still good; one that was rewritten may not be."""
    container, start = containers.identify(extent)
    signal = wav.parse(extent, start) if container == "wav" else None
    if not signal or signal != layout[: len(signal)]:
        raise changed("another header")


def _decode(
    extent: Extent, layout: Layout, start: int, frames: int, stopwatch: Stopwatch | None
) -> Samples:
    is_whole = layout.codec == SOUNDFILE and frames == layout.frames
    if is_whole and (samples := flac.decode(extent, layout, stopwatch)) is not None:
        return samples
    if stopwatch:
        _fetch(extent, layout, start, frames)
        stopwatch.lap("disk")
    container, begin = containers.identify(extent)
    if layout.codec == FFMPEG and container in ffmpeg.CONTAINERS:
        with extent.as_file() as path:
            samples = ffmpeg.decode(path, container, layout, start, frames)
    else:
        is_bare = layout.codec == BARE_MP3 and container == "mp3"
        with (
            spilled(mp3.with_length_header(extent, begin)) if is_bare else extent.as_file() as path
        ):
            samples = sndfile.decode(path, layout, start, frames)
    if len(samples) < frames:
        raise Unreadable(f"truncated or damaged: it gave {len(samples):,} of {frames:,} samples")
    return samples


def _fetch(extent: Extent, layout: Layout, start: int, frames: int) -> None:
    """Draw roughly the bytes needed into the page cache, so that the decoder need not wait."""
    first = extent.length * start // layout.frames if layout.codec != FFMPEG else 0
    last = extent.length * (start + frames) // layout.frames
    margin = min(max((last - first) // 4, _LEAST_MARGIN), _FETCH_BYTES)
    for at in range(max(0, first - margin), last + margin, _FETCH_BYTES):
        extent.read(at, min(_FETCH_BYTES, last + margin - at))


def _to_mono(samples: Samples, channel: int) -> Samples:
    channels = samples.shape[1]
    if channel >= 0 or channels == 1:
        return np.ascontiguousarray(samples[:, max(channel, 0)])
    # Column by column: NumPy sums along a short axis many times more slowly.
    mix = samples[:, 0].astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for other in range(1, channels):
            mix += samples[:, other]
        mix /= channels * (32768 if samples.dtype.kind == "i" else 1)
    return mix
