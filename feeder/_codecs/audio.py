"""Mono samples from a file of known layout. This is the daemon's hot path."""

import os
import stat

import numpy as np

from feeder._codecs import containers, ffmpeg, flac, mp3, pcm, sndfile, wav
from feeder._codecs.audio_info import (
    BARE_MP3,
    DECODED,
    FFMPEG,
    MAX_CHANNELS,
    MAX_SAMPLE_RATE,
    MAX_SAMPLES_PER_READ,
    SOUNDFILE,
    AudioHeader,
    AudioInfo,
    check_length,
)
from feeder._core.arrays import Audio
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import READ_ONLY, BadDataError, Extent, changed, read_into, spilled

_INT16 = np.dtype("<i2")
_FETCH_BYTES, _LEAST_MARGIN = 1 << 18, 1 << 14


def read_audio(
    path: str,
    layout: AudioInfo,
    start: int,
    frames: int,
    channel: int = -1,
    stopwatch: Stopwatch | None = None,
) -> Audio:
    """Exactly `frames` samples of a channel, or of their mean. Raises `Unreadable` or `OSError`."""
    codec, _, channels, _, header, offset, length, size, modified = layout
    if frames * channels > MAX_SAMPLES_PER_READ:
        raise BadDataError(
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


def decode_audio(data: bytes) -> tuple[Audio, int]:
    """The mono samples and the sample rate of an audio file's bytes."""
    try:
        with spilled(data) as path:
            layout = probe_audio(path)
            return read_audio(path, layout, 0, layout.frames), layout.sample_rate
    except (BadDataError, OSError) as error:
        raise DataError(f"Cannot use the audio that was sent: {error}.") from error


def _check_header(extent: Extent, layout: AudioInfo) -> None:
    """A file that was only touched or copied is still good; one that was rewritten may not be."""
    container, start = containers.identify(extent)
    signal = wav.parse(extent, start) if container == "wav" else None
    if not signal or signal != layout[: len(signal)]:
        raise changed("another header")


def _decode(
    extent: Extent, layout: AudioInfo, start: int, frames: int, stopwatch: Stopwatch | None
) -> Audio:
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
        raise BadDataError(f"truncated or damaged: it gave {len(samples):,} of {frames:,} samples")
    return samples


def _fetch(extent: Extent, layout: AudioInfo, start: int, frames: int) -> None:
    """Draw roughly the bytes needed into the page cache, so that the decoder need not wait."""
    first = extent.length * start // layout.frames if layout.codec != FFMPEG else 0
    last = extent.length * (start + frames) // layout.frames
    margin = min(max((last - first) // 4, _LEAST_MARGIN), _FETCH_BYTES)
    for at in range(max(0, first - margin), last + margin, _FETCH_BYTES):
        extent.read(at, min(_FETCH_BYTES, last + margin - at))


def _to_mono(samples: Audio, channel: int) -> Audio:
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


# MERGED: Learns the layout of an audio file from its content; its name counts for nothing.


_SCAN_SAMPLES = 1 << 20


def probe_audio(path: str, offset: int = 0, length: int = -1) -> AudioInfo:
    """The layout of a file, or of `length` bytes of it. Raises `Unreadable` or `OSError`."""
    descriptor = os.open(path, READ_ONLY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise BadDataError("not audio but a folder or a device")
        if length < 0:
            length = status.st_size
        if length == 0:
            raise BadDataError("empty file")
        if offset + length > status.st_size:
            raise BadDataError("truncated: the archive ends inside it")
        signal = _measure(Extent(path, descriptor, status.st_size, offset, length))
        _check(signal)
        layout = AudioInfo(*signal, offset, length, status.st_size, status.st_mtime_ns)
        if layout.codec.endswith((b"f4", b"f8")):
            _scan_floats(descriptor, layout)
        return layout
    finally:
        os.close(descriptor)


def _measure(extent: Extent) -> AudioHeader:
    container, start = containers.identify(extent)
    if container == "wav" and (signal := wav.parse(extent, start)):
        return signal
    if container == "mp3" and not mp3.states_length(extent, start):
        with spilled(mp3.with_length_header(extent, start)) as path:
            return sndfile.measure(path, BARE_MP3)
    containers.check_whole(extent, container)
    with extent.as_file() as path:
        if container in ffmpeg.CONTAINERS:
            return ffmpeg.measure(path, container)
        return sndfile.measure(path, SOUNDFILE)


def _check(signal: AudioHeader) -> None:
    if signal.frames == 0:
        raise BadDataError("no samples")
    if not 0 < signal.sample_rate <= MAX_SAMPLE_RATE or signal.channels > MAX_CHANNELS:
        raise BadDataError(
            f"damaged header: {signal.channels} channels at {signal.sample_rate:,} Hz"
        )
    check_length(signal.frames, signal.sample_rate)


def _scan_floats(descriptor: int, layout: AudioInfo) -> None:
    """Find NaN now, while the clip can still be left out, and not in the middle of a run."""
    step = _SCAN_SAMPLES // layout.channels
    for start in range(0, layout.frames, step):
        raw = pcm.fetch(descriptor, layout, start, min(step, layout.frames - start))
        pcm.check_finite(pcm.convert(raw, layout))


# MERGED: Audio files: `probe` learns a file's `Layout` once, and `read` uses it to fetch samples.


SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aac", ".mp4", ".oga"),
    *(".sph", ".aiff", ".aif", ".aifc", ".w64", ".rf64", ".caf", ".au", ".wma", ".amr", ".mka"),
)


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
