"""Learns the layout of an audio file from its content; its name counts for nothing."""

import os
import stat

from feeder._corpus.audio import containers, ffmpeg, mp3, pcm, sndfile, wav
from feeder._corpus.audio.files import READ_ONLY, Extent, spilled
from feeder._corpus.audio.layout import (
    BARE_MP3,
    MAX_CHANNELS,
    MAX_SAMPLE_RATE,
    SOUNDFILE,
    Layout,
    Signal,
    Unreadable,
    check_length,
)

_SCAN_SAMPLES = 1 << 20


def probe(path: str, offset: int = 0, length: int = -1) -> Layout:
    """The layout of a file, or of `length` bytes of it. Raises `Unreadable` or `OSError`."""
    descriptor = os.open(path, READ_ONLY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("not audio but a folder or a device")
        if length < 0:
            length = status.st_size
        if length == 0:
            raise Unreadable("empty file")
        if offset + length > status.st_size:
            raise Unreadable("truncated: the archive ends inside it")
        signal = _measure(Extent(path, descriptor, status.st_size, offset, length))
        _check(signal)
        layout = Layout(*signal, offset, length, status.st_size, status.st_mtime_ns)
        if layout.codec.endswith((b"f4", b"f8")):
            _scan_floats(descriptor, layout)
        return layout
    finally:
        os.close(descriptor)


def _measure(extent: Extent) -> Signal:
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


def _check(signal: Signal) -> None:
    if signal.frames == 0:
        raise Unreadable("no samples")
    if not 0 < signal.sample_rate <= MAX_SAMPLE_RATE or signal.channels > MAX_CHANNELS:
        raise Unreadable(f"damaged header: {signal.channels} channels at {signal.sample_rate:,} Hz")
    check_length(signal.frames, signal.sample_rate)


def _scan_floats(descriptor: int, layout: Layout) -> None:
    """Find NaN now, while the clip can still be left out, and not in the middle of a run."""
    step = _SCAN_SAMPLES // layout.channels
    for start in range(0, layout.frames, step):
        raw = pcm.fetch(descriptor, layout, start, min(step, layout.frames - start))
        pcm.check_finite(pcm.convert(raw, layout))
