"""The codec that uses libsndfile: FLAC, MP3, Ogg, AIFF, SPHERE, compressed WAV and others."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

from feeder._codecs import containers, flac
from feeder._codecs.audio_info import BARE_MP3, SOUNDFILE, AudioHeader, AudioInfo, check_length
from feeder._codecs.codec import Codec, prefetch
from feeder._codecs.containers import Container
from feeder._core.arrays import Audio
from feeder._core.stopwatch import Stopwatch
from feeder._io.source import BadDataError, ByteSource, file_changed_error

_INT16_SUBTYPES = frozenset({"PCM_16", "ULAW", "ALAW"})
_LOSSY_SUBTYPES = frozenset({"MPEG_LAYER_III", "VORBIS", "OPUS"})
_UNKNOWN_LENGTH = 2**63 - 1
_BLOCK_FRAMES = 1 << 16
# After a seek, a lossy decoder must first decode some earlier audio. Even then it rounds
# differently from a read that began at the start, and the MP3 decoder may print warnings. So we
# seek only far into a recording.
_PREROLL_SECONDS = 1
_MIN_SEEK_SECONDS = 30


def probe(source: ByteSource, container: Container) -> AudioHeader:
    return read_header(source, SOUNDFILE)


def decode(
    source: ByteSource, info: AudioInfo, start: int, frames: int, stopwatch: Stopwatch | None
) -> Audio:
    is_whole = info.codec == SOUNDFILE and frames == info.frames
    if is_whole and (samples := flac.decode_whole(source, info, stopwatch)) is not None:
        return samples
    if stopwatch:
        prefetch(source, info, start, start + frames, stopwatch)
    containers.identify(source)  # gives a clear error if the file is no longer audio
    return read_frames(source, info, start, frames)


CODEC = Codec([SOUNDFILE], probe, decode)


def read_header(source: ByteSource, codec_id: bytes) -> AudioHeader:
    """Ask libsndfile for the format. If the length is not stated, decode the file to count it."""
    with _open(source) as sound:
        frames = sound.frames
        if frames == _UNKNOWN_LENGTH or codec_id == BARE_MP3:
            frames = _skip_frames(sound, _UNKNOWN_LENGTH)
        elif frames and sound.format == "FLAC" and not _has_last_frame(sound):
            raise BadDataError(f"truncated: it ends before the {frames:,} samples that it states")
        return AudioHeader(codec_id, sound.samplerate, sound.channels, frames)


def read_frames(source: ByteSource, info: AudioInfo, start: int, frames: int) -> Audio:
    """Decode up to `frames` frames with libsndfile, as [frames, channels]."""
    with _open(source) as sound:
        if (sound.samplerate, sound.channels) != (info.sample_rate, info.channels):
            raise file_changed_error("another sample rate or channel count")
        if info.codec == SOUNDFILE and sound.frames not in (info.frames, _UNKNOWN_LENGTH):
            raise file_changed_error(f"{sound.frames:,} samples, not {info.frames:,}")
        if position := _seek_position(sound, start):
            sound.seek(position)
        _skip_frames(sound, start - position)
        dtype = np.int16 if sound.subtype in _INT16_SUBTYPES else np.float32
        samples: Audio = sound.read(out=np.empty((frames, info.channels), dtype))
        return samples


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """A `soundfile.SoundFile` that seeks only when it is told to."""

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, to where it already is. That is slow for
        # FLAC, fails at the end of a stream of unknown length, and disturbs the MP3 decoder.
        return False


@contextmanager
def _open(source: ByteSource) -> Iterator[_SequentialSoundFile]:
    try:
        with (
            source.local_path() as path,
            _SequentialSoundFile(path if sys.platform == "win32" else os.fsencode(path)) as sound,
        ):
            yield sound
    except soundfile.LibsndfileError as error:
        raise BadDataError(f"damaged or unsupported audio ({error.error_string})") from error


def _seek_position(sound: _SequentialSoundFile, start: int) -> int:
    """The frame at which decoding must begin, to get correct samples from `start` on."""
    rate: int = sound.samplerate
    if sound.subtype in _LOSSY_SUBTYPES:
        return start - _PREROLL_SECONDS * rate if start > _MIN_SEEK_SECONDS * rate else 0
    return start if soundfile.SoundFile.seekable(sound) else 0


def _has_last_frame(sound: _SequentialSoundFile) -> bool:
    try:
        sound.seek(sound.frames - 1)
        return len(sound.read(1)) == 1
    except soundfile.LibsndfileError:
        return False


def _skip_frames(sound: _SequentialSoundFile, frames: int) -> int:
    """Decode and discard up to `frames` frames. Returns how many there were."""
    done = 0
    while done < frames:
        if not (count := len(sound.read(min(_BLOCK_FRAMES, frames - done), "float32"))):
            break
        done += count
        check_length(done, sound.samplerate)
    return done
