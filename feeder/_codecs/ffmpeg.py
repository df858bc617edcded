"""The codec that uses FFmpeg, through PyAV, for the containers that libsndfile does not know."""

from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from feeder._codecs import containers, pcm
from feeder._codecs.audio_info import FFMPEG, AudioHeader, AudioInfo, check_length
from feeder._codecs.codec import Codec, prefetch
from feeder._codecs.containers import Container
from feeder._core.arrays import Audio
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import BadDataError, ByteSource, file_changed_error

CONTAINERS = ("mp4", "matroska", "aac", "asf", "amr")
"""These are also FFmpeg's own names for the formats."""


def is_installed() -> bool:
    return find_spec("av") is not None


def probe(source: ByteSource, container: Container) -> AudioHeader:
    """Decode the whole file, because these containers state their length only roughly."""
    header = AudioHeader(FFMPEG, 0, 0, 0)
    with source.local_path() as path:
        for sample_rate, block in _decode_blocks(path, container.name):
            channels = block.shape[1]
            if header.frames and (sample_rate, channels) != (header.sample_rate, header.channels):
                raise BadDataError(
                    "its sample rate or channel count changes midway; convert it to FLAC"
                )
            header = AudioHeader(FFMPEG, sample_rate, channels, header.frames + len(block))
            check_length(header.frames, sample_rate)
    return header


def decode(
    source: ByteSource, info: AudioInfo, start: int, frames: int, stopwatch: Stopwatch | None
) -> Audio | None:
    """Decode from the beginning of the file, because seeking in these containers is not exact."""
    if stopwatch:
        prefetch(source, info, 0, start + frames, stopwatch)
    container = containers.identify(source)
    if container.name not in CONTAINERS:  # it was replaced after indexing
        return None
    parts = [np.empty((0, info.channels), np.float32)]
    position = 0
    with source.local_path() as path, closing(_decode_blocks(path, container.name)) as blocks:
        for sample_rate, block in blocks:
            if (sample_rate, block.shape[1]) != (info.sample_rate, info.channels):
                raise file_changed_error("another sample rate or channel count")
            if position + len(block) > start:
                parts.append(block[max(0, start - position) : start + frames - position])
            position += len(block)
            if position >= start + frames:
                break
    return np.concatenate(parts)


CODEC = Codec([FFMPEG], probe, decode)


def _decode_blocks(path: str, container: str) -> Generator[tuple[int, Audio], None, None]:
    """Yield the sample rate and the [frames, channels] samples of each block of the file."""
    try:
        import av
    except ImportError:
        raise BadDataError(
            f"{container} audio needs the `codecs` extra: pip install 'speech-feeder[codecs]'"
        ) from None
    try:
        # If FFmpeg guessed the format, it would follow playlists, which name other files and hosts.
        with av.open(f"file:{path}", format=container, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadDataError("not audio: the file has no sound track")
            for frame in file.decode(file.streams.audio[0]):
                yield frame.sample_rate, _to_samples(frame)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadDataError(f"truncated or damaged audio ({reason})") from error


def _to_samples(frame: Any) -> Audio:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    return pcm.to_float(values)
