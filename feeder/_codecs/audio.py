"""Probes and reads one audio file in any supported format.

`probe_audio` finds a file's `AudioInfo` once, from its content and never from its name.
`read_audio` then uses that to read any range of samples. batch.py reads many files at once.
"""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from feeder._codecs import containers, decoder, ffmpeg, flac_checks, joined, mp3, pcm, sndfile, wav
from feeder._codecs.audio_info import (
    FFMPEG,
    JOINED,
    MAX_CHANNELS,
    MAX_SAMPLE_RATE,
    MAX_SAMPLES_PER_READ,
    SAMPLE_BYTES,
    SOUNDFILE,
    STATED,
    AudioHeader,
    AudioInfo,
    check_length,
)
from feeder._codecs.containers import Container
from feeder._core.arrays import Audio
from feeder._core.errors import DataError
from feeder._core.stopwatch import Stopwatch
from feeder._io.os_errors import raising_if_passing
from feeder._io.source import (
    BadDataError,
    ByteSource,
    MemorySource,
    file_changed_error,
    open_source,
)

PROBES: dict[str, Callable[[ByteSource, Container], AudioHeader | None]] = {
    "wav": wav.probe,
    "mp3": mp3.probe,
    **dict.fromkeys(("flac", "ogg", "aiff", "w64", "sphere", "au", "caf"), sndfile.probe),
    **dict.fromkeys(ffmpeg.CONTAINERS, ffmpeg.probe),
}
"""For each container, the function that finds the codec id, the rate and the exact length.

It raises `BadDataError` if the file is damaged, or returns None to leave the file to libsndfile.
"""

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm", ".aac", ".mp4", ".oga"),
    *(".sph", ".aiff", ".aif", ".aifc", ".w64", ".rf64", ".caf", ".au", ".wma", ".amr", ".mka"),
)
"""The endings by which corpus readers tell audio files from other files."""

_INT16 = np.dtype("<i2")


def is_audio_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def probe_audio(path: str, offset: int = 0, length: int = -1) -> AudioInfo:
    """Probe an audio file, or the archive member of `length` bytes at `offset`.

    Raises `BadDataError` or `OSError`.
    """
    with closing(open_source(path)) as source:
        return probe_source(source, offset, length)


def can_check_length(source: ByteSource) -> bool:
    """Whether a read would notice a wrong length. FLAC that was written to a pipe states none."""
    name, start = containers.identify(source)
    if name != "flac":
        return name == "wav"
    return int.from_bytes(source.read(start + 21, 5), "big") % (1 << 36) > 0


def read_audio(
    source: ByteSource,
    info: AudioInfo,
    start: int,
    frames: int,
    channel: int = -1,
    stopwatch: Stopwatch | None = None,
) -> Audio:
    """Read exactly `frames` samples of one channel, or with -1 of the mean of all channels.

    `source` is the whole file that was probed, which may be an archive. Raises `BadDataError` or
    `OSError`.
    """
    codec_id, _, channels, _, header_bytes, offset, length, indexed_size, indexed_time = info
    if frames * channels > MAX_SAMPLES_PER_READ:
        raise BadDataError(
            f"too long to read at once: {frames * channels:,} samples, where the limit is "
            f"{MAX_SAMPLES_PER_READ:,}; cut it into shorter clips"
        )
    if codec_id == STATED:
        try:
            return read_audio(
                source, info._replace(codec=SOUNDFILE), start, frames, channel, stopwatch
            )
        except BadDataError:
            return read_audio(
                source, _probe_stated(source, info), start, frames, channel, stopwatch
            )
    size, modified_ns = source.stamp()
    if size != indexed_size:
        raise file_changed_error(f"{size:,} bytes, not {indexed_size:,}")
    if codec_id == JOINED:
        return _read_joined(source, info, start, frames, channel, stopwatch)
    # Uncompressed samples are read without their header. Other decoders check it at every read.
    if modified_ns != indexed_time and codec_id in SAMPLE_BYTES:
        wav.check_same_header(source.slice(offset, length), info)

    # The most common audio needs no decoding at all.
    if codec_id == pcm.INT16 and channels == 1:
        samples: Audio = np.empty(frames, _INT16)
        source.read_into(samples, offset + header_bytes + 2 * start)
        if stopwatch:
            stopwatch.lap("disk")
        return samples

    decode = ffmpeg.decode if codec_id == FFMPEG else decoder.decode
    stopwatch = stopwatch or Stopwatch()
    samples = decode(source.slice(offset, length), info, start, frames, channel, stopwatch)
    stopwatch.lap("decoding")
    return samples


def decode_audio(data: bytes) -> tuple[Audio, int]:
    """Decode the bytes of a whole audio file into mono samples and their sample rate."""
    source = MemorySource(data)
    try:
        with raising_if_passing("the audio"):
            info = probe_source(source, 0, -1)
            return read_audio(source, info, 0, info.frames), info.sample_rate
    except (BadDataError, OSError) as error:
        raise DataError(f"Cannot use the audio that was sent: {error}.") from error


def probe_source(source: ByteSource, offset: int, length: int) -> AudioInfo:
    """Like `probe_audio`, for a file that is open."""
    size, modified_ns = source.stamp()
    if not source.is_regular:
        raise BadDataError("not audio but a folder or a device")
    if length < 0:
        length = size
    if length == 0:
        raise BadDataError("empty file")
    if offset + length > size:
        raise BadDataError("truncated: the archive ends inside it")

    member = source.slice(offset, length)
    container = containers.identify(member)
    if joined.ends_as_stated(member, container):
        header = _probe_header(member, container)
    elif parts := _probe_parts(member):
        header = joined.join_headers(parts)
    else:
        header = _check_and_probe(member)
    _check_limits(header)
    return AudioInfo(*header, offset, length, size, modified_ns)


def _probe_header(source: ByteSource, container: Container) -> AudioHeader:
    header = PROBES[container.name](source, container) or sndfile.probe(source, container)
    if header.codec in pcm.FLOAT_IDS:
        pcm.check_all_finite(source, header)
    return header


def _check_and_probe(source: ByteSource) -> AudioHeader:
    """Probe one file, which may be truncated."""
    container = containers.identify(source)
    containers.check_complete(source, container)
    if container.name == "flac":
        flac_checks.check_last_frames(source, container.start)
    return _probe_header(source, container)


def _probe_parts(source: ByteSource) -> Sequence[joined.Part]:
    """Probe the parts of a joined file. Any other file has none."""
    data = joined.read_all(source)
    ranges, parts = joined.split(data), []
    for number, (offset, length) in enumerate(ranges if len(ranges) > 1 else (), 1):
        try:
            header = _check_and_probe(MemorySource(data).slice(offset, length))
        except BadDataError as error:
            raise BadDataError(
                f"joined from {len(ranges)} files, and number {number} (from byte {offset:,} on) "
                f"cannot be used: {error}"
            ) from error
        parts.append(joined.Part(header, offset, length))
    return parts


def _read_joined(
    source: ByteSource,
    info: AudioInfo,
    start: int,
    frames: int,
    channel: int,
    stopwatch: Stopwatch | None,
) -> Audio:
    parts = joined.recall(info.header_bytes)
    if parts is None:
        parts = _probe_parts(source.slice(info.offset, info.length))
        if not parts or joined.join_headers(parts).header_bytes != info.header_bytes:
            raise file_changed_error("it is joined from other parts")
    pieces = []
    for header, offset, length in parts:
        first, stop = max(start, 0), min(start + frames, header.frames)
        if first < stop:
            part = AudioInfo(*header, info.offset + offset, length, *info[-2:])
            pieces.append(read_audio(source, part, first, stop - first, channel, stopwatch))
        start -= header.frames
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = list(map(pcm.to_float, pieces))
    return np.concatenate(pieces) if pieces else np.empty(0, _INT16)


def _probe_stated(source: ByteSource, stated: AudioInfo) -> AudioInfo:
    """Probe a file that could not be read with its manifest's header, and say how they differ."""

    def describe(info: AudioInfo) -> str:
        return f"{info.frames:,} samples at {info.sample_rate:,} Hz in {info.channels} channel(s)"

    real = probe_source(source, stated.offset, stated.length)
    if describe(real) != describe(stated):
        raise BadDataError(
            f"it has {describe(real)}, but was indexed from its manifest with {describe(stated)}; "
            "run `feeder check` to read every header and correct the index"
        )
    return real


def _check_limits(header: AudioHeader) -> None:
    if header.frames == 0:
        raise BadDataError("no samples")
    if not 0 < header.sample_rate <= MAX_SAMPLE_RATE or header.channels > MAX_CHANNELS:
        raise BadDataError(
            f"damaged header: {header.channels} channels at {header.sample_rate:,} Hz"
        )
    check_length(header.frames, header.sample_rate)
