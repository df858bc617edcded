"""Decoding through PyAV, for the containers that libsndfile does not know."""

from collections.abc import Generator
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from feeder._codecs import pcm
from feeder._codecs.audio_info import FFMPEG, AudioHeader, AudioInfo, check_length
from feeder._core.arrays import Audio
from feeder._io.source import BadDataError, changed

CONTAINERS = frozenset({"mp4", "matroska", "aac", "asf", "amr"})


def is_installed() -> bool:
    return find_spec("av") is not None


def measure(path: str, container: str) -> AudioHeader:
    """Decodes everything, as these containers state their length only roughly."""
    signal = AudioHeader(FFMPEG, 0, 0, 0)
    for sample_rate, block in _blocks(path, container):
        if signal.frames and (sample_rate, block.shape[1]) != (signal.sample_rate, signal.channels):
            raise BadDataError(
                "its sample rate or channel count changes midway; convert it to FLAC"
            )
        signal = AudioHeader(FFMPEG, sample_rate, block.shape[1], signal.frames + len(block))
        check_length(signal.frames, sample_rate)
    return signal


def decode(path: str, container: str, layout: AudioInfo, start: int, frames: int) -> Audio:
    """Up to `frames` frames, as [frames, channels]. Their seeks are inexact, so there is none."""
    wanted = [np.empty((0, layout.channels), np.float32)]
    at = 0
    with closing(_blocks(path, container)) as blocks:
        for sample_rate, block in blocks:
            if (sample_rate, block.shape[1]) != (layout.sample_rate, layout.channels):
                raise changed("another sample rate or channel count")
            if at + len(block) > start:
                wanted.append(block[max(0, start - at) : start + frames - at])
            at += len(block)
            if at >= start + frames:
                break
    return np.concatenate(wanted)


def _blocks(path: str, container: str) -> Generator[tuple[int, Audio], None, None]:
    try:
        import av
    except ImportError:
        raise BadDataError(
            f"{container} audio needs the `codecs` extra: pip install 'speech-feeder[codecs]'"
        ) from None
    try:
        # Left to guess, FFmpeg would also follow playlists, which name other files and hosts.
        with av.open(f"file:{path}", format=container, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise BadDataError("not audio: the file has no sound track")
            for frame in file.decode(file.streams.audio[0]):
                yield frame.sample_rate, _samples(frame)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadDataError(f"truncated or damaged audio ({reason})") from error


def _samples(frame: Any) -> Audio:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    return pcm.to_float(values)
