"""The codec that uses libsndfile: FLAC, MP3, Ogg, AIFF, SPHERE, compressed WAV and others.

It probes files through soundfile. To decode them, sndfile_kernel.py calls the C library itself.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soundfile

from feeder._codecs import containers, flac_checks, libraries
from feeder._codecs.audio_info import BARE_MP3, SOUNDFILE, AudioHeader, check_length
from feeder._codecs.containers import Container
from feeder._core.arrays import Bytes, Ints2D
from feeder._core.once import once
from feeder._io.source import BadDataError, ByteSource, SliceSource

_UNKNOWN_LENGTH = 2**63 - 1
_BLOCK_FRAMES = 1 << 16

_thread_local = threading.local()


def probe(source: ByteSource, container: Container) -> AudioHeader:
    if container.name == "flac" and container.start:  # After a long tag, libsndfile cannot seek.
        with _SourceFile(source.slice(container.start, source.size - container.start)) as file:
            return _read_header(file, SOUNDFILE)
    # Through callbacks, libsndfile cannot skip the tags before any other container than MP3.
    if (
        isinstance(source, SliceSource)
        and source.is_part
        and (container.name == "mp3" or not container.start)
    ):
        with _SourceFile(source) as file:
            return _read_header(file, SOUNDFILE)
    return read_header(source, SOUNDFILE)


def verify_flac(source: ByteSource) -> None:
    """If this is a FLAC file, decode all of it and compare the samples with the MD5 in its header.

    Raises `BadDataError` or `OSError`.
    """
    name, start = containers.identify(source)
    if name != "flac":
        return
    flac_checks.check_last_frames(source, start)  # an earlier release may have indexed the file
    if not (stated := flac_checks.read_md5(source, start)):
        return
    depth = flac_checks.bit_depth(flac_checks.read_format(source, start))
    md5 = hashlib.md5(usedforsecurity=False)
    with _SourceFile(source.slice(start, source.size - start)) as file, _open(file) as sound:
        while len(block := sound.read(_BLOCK_FRAMES, "int32")):
            # The MD5 is of interleaved little-endian samples, each in as few bytes as hold it.
            samples = (block.reshape(-1, 1) >> 32 - depth).astype("<i4", copy=False)
            md5.update(samples.view(np.uint8)[:, : -(-depth // 8)].tobytes())
    if md5.digest() != stated:
        raise BadDataError("damaged: its samples do not match the MD5 in its header")


def decode_all(memory: Bytes, jobs: Ints2D) -> None:
    """Decode all pending jobs, or record why that failed."""
    _load_kernel()(memory, jobs)


def library_error(code: int) -> BadDataError:
    # libsndfile has one error code for all files that fail to open, so another thread may clear it.
    cause = f" ({soundfile.LibsndfileError(code).error_string})" if code else ""
    return BadDataError(f"damaged or unsupported audio{cause}")


@once
def _load_kernel() -> Callable[[Bytes, Ints2D], None]:
    from feeder._codecs import file_kernel, sndfile_kernel
    from feeder._jit.compiler import compile_callback, compile_kernel

    kernel = compile_kernel(sndfile_kernel.decode_all)
    callbacks = [  # libsndfile's SF_VIRTUAL_IO
        compile_callback(file_kernel.view_size),
        compile_callback(file_kernel.view_seek),
        compile_callback(file_kernel.view_read),
        0,  # for writing
        compile_callback(file_kernel.view_tell),
    ]

    def run(memory: Bytes, jobs: Ints2D) -> None:
        if not hasattr(_thread_local, "buffers"):
            _thread_local.buffers = sndfile_kernel.make_buffers(callbacks)
        sndfile, opus = libraries.load_libsndfile(), libraries.load_libopus()
        kernel(memory, jobs, sndfile, opus, _thread_local.buffers)

    return run


def read_header(source: ByteSource, codec_id: bytes) -> AudioHeader:
    """Ask libsndfile for the format. If the length is not stated, decode the file to count it."""
    with source.local_path() as path:
        return _read_header(path if sys.platform == "win32" else os.fsencode(path), codec_id)


def _read_header(file: "str | bytes | _SourceFile", codec_id: bytes) -> AudioHeader:
    with _open(file) as sound:
        frames = sound.frames
        if frames == _UNKNOWN_LENGTH or codec_id == BARE_MP3:
            frames = _count_frames(sound)
        elif frames and sound.format == "FLAC" and not _has_last_frame(sound):
            raise BadDataError(
                f"truncated: the header says {frames:,} samples, but the file holds fewer"
            )
        return AudioHeader(codec_id, sound.samplerate, sound.channels, frames)


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """A `soundfile.SoundFile` that seeks only when it is told to."""

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, to where it already is. That is slow for
        # FLAC, fails at the end of a stream of unknown length, and disturbs the MP3 decoder.
        return False


class _SourceFile:
    """Lets libsndfile read only the bytes that it needs of an archive's member.

    An error cannot pass through the library, so it is raised at the end of the `with` block.
    """

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0
        self._error: Exception | None = None

    def __enter__(self) -> "_SourceFile":
        return self

    def __exit__(self, *_: object) -> None:
        if self._error:
            raise self._error

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        if (position := offset + (0, self._position, self._source.size)[whence]) >= 0:
            self._position = position

    def readinto(self, buffer: Any) -> int:
        try:
            data = b"" if self._error else self._source.read(self._position, len(buffer))
        except Exception as error:
            self._error, data = error, b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _open(file: str | bytes | _SourceFile) -> Iterator[_SequentialSoundFile]:
    try:
        with _SequentialSoundFile(file) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise library_error(error.code) from error


def _has_last_frame(sound: _SequentialSoundFile) -> bool:
    try:
        sound.seek(sound.frames - 1)
        return len(sound.read(1)) == 1
    except soundfile.LibsndfileError:
        return False


def _count_frames(sound: _SequentialSoundFile) -> int:
    frames = 0
    while count := len(sound.read(_BLOCK_FRAMES, "float32")):
        frames += count
        check_length(frames, sound.samplerate)
    return frames
