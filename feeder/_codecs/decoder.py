"""Decodes a table of jobs with the native decoders, or one span of a `ByteSource`."""

import ctypes
import threading
from typing import Any

import numpy as np

from feeder._codecs import containers, flac, flac_checks, jobs, pcm, sndfile
from feeder._codecs.audio_info import SAMPLE_BYTES, AudioInfo
from feeder._codecs.jobs import CODEC_IDS, SLACK_BYTES, DecodeJob
from feeder._codecs.libraries import function_address
from feeder._core.arrays import Audio, Bytes, Ints2D
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import BadDataError, ByteSource, file_changed_error

# Each takes the jobs that those before it have left.
_DECODERS = (pcm.decode_all, flac.decode_all, sndfile.decode_all)

_SMALL_FILE_BYTES = 1 << 19
_MAX_WHOLE_FILE_BYTES = 1 << 26

_thread_local = threading.local()


def is_read_whole(size: Any, file_frames: Any, frames: Any) -> Any:
    """Whether to read all of a compressed file, and not blocks. It takes numbers or arrays."""
    is_mostly_needed = (size - _SMALL_FILE_BYTES) * file_frames <= 2 * size * frames
    return is_mostly_needed & (size <= _MAX_WHOLE_FILE_BYTES)


def decode_all(memory: Bytes, table: Ints2D) -> None:
    """Decode all pending jobs, as jobs.py describes."""
    statuses = table[:, jobs.STATUS]
    for decode_own in _DECODERS:
        if jobs.PENDING in statuses.tolist():
            decode_own(memory, table)


def decode(
    source: ByteSource, info: AudioInfo, start: int, frames: int, channel: int, stopwatch: Stopwatch
) -> Audio:
    """Decode mono samples of one file, or raise an error that says why that failed."""
    frame_bytes = SAMPLE_BYTES.get(info.codec, 0) * info.channels
    size = frames * frame_bytes if frame_bytes else source.size
    is_in_memory = bool(frame_bytes or is_read_whole(size, info.frames, frames))
    memory = np.empty(4 * frames + size * is_in_memory + SLACK_BYTES, np.uint8)
    reader = _SourceReader(source, stopwatch)
    if is_in_memory:
        reader.read_into(memory[4 * frames :][:size], info.header_bytes + start * frame_bytes)
    job = DecodeJob(
        *(4 * frames, size, 0, frames, info.sample_rate, info.channels, channel),
        *(CODEC_IDS.index(info.codec), start, info.frames, 0 if is_in_memory else _READER_ADDRESS),
    )
    table, _thread_local.reader = np.array([job], np.int64), reader
    decode_all(memory, table)
    del _thread_local.reader
    status, detail = table[0, jobs.STATUS :].tolist()
    if status > 0:
        return memory[: status * frames].view(np.int16 if status == jobs.INT16 else np.float32)
    if reader.error:
        raise reader.error
    container = containers.identify(source)  # gives a clear error if the file is no longer audio
    if status == jobs.FORMAT_CHANGES:
        stream_format = flac_checks.read_format(source, container.start)
        raise flac_checks.format_change_error(stream_format, detail)
    if status == jobs.MORE_STREAMS:
        raise flac_checks.more_streams_error()
    if status == jobs.OTHER_FORMAT:
        raise file_changed_error("another sample rate or channel count")
    if status == jobs.OTHER_LENGTH:
        raise file_changed_error(f"{detail:,} samples, not {info.frames:,}")
    if status == jobs.TOO_SHORT:
        raise too_short_error(detail, frames)
    raise pcm.not_finite_error() if status == jobs.NOT_FINITE else sndfile.library_error(detail)


def too_short_error(found: int, frames: int) -> BadDataError:
    return BadDataError(f"truncated or damaged: it gave {found:,} of {frames:,} samples")


class _SourceReader:
    """Reads a `ByteSource` for the kernel, and keeps any error, which cannot pass through C."""

    def __init__(self, source: ByteSource, stopwatch: Stopwatch) -> None:
        self._source = source
        self._stopwatch = stopwatch
        self.error: BaseException | None = None

    def read_into(self, array: Bytes, offset: int) -> None:
        self._stopwatch.lap("decoding")
        self._source.read_into(array, offset)
        self._stopwatch.lap("disk")


def _read_block(address: int, count: int, offset: int) -> int:
    reader: _SourceReader = _thread_local.reader
    try:
        block = (ctypes.c_uint8 * count).from_address(address)
        reader.read_into(np.frombuffer(memoryview(block), np.uint8), offset)
    except BaseException as error:
        reader.error = error
        return -1
    return count


_C_READER = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(_read_block)
_READER_ADDRESS = function_address(_C_READER)
