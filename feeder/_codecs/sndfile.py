"""Decoding through libsndfile: FLAC, MP3, Ogg, AIFF, SPHERE and compressed WAV."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

from feeder._codecs.audio_info import BARE_MP3, SOUNDFILE, AudioHeader, AudioInfo, check_length
from feeder._core.arrays import Audio
from feeder._io.source import BadDataError, changed

_FITS_INT16 = frozenset({"PCM_16", "ULAW", "ALAW"})
_LOSSY = frozenset({"MPEG_LAYER_III", "VORBIS", "OPUS"})
_UNKNOWN_LENGTH = 2**63 - 1
_BLOCK = 1 << 16
# After a seek a lossy decoder needs a run-up, and even then rounds otherwise than in an unbroken
# read, while the MP3 decoder may grumble on stderr. So only long recordings are worth a seek.
_RUN_UP_SECONDS = 1
_WORTH_SEEKING_SECONDS = 30


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, to where it already is. That is slow for
        # FLAC, fails at the end of a stream of unknown length, and upsets the MP3 decoder.
        return False


def measure(path: str, codec: bytes) -> AudioHeader:
    with _opened(path) as sound:
        frames = sound.frames
        if frames == _UNKNOWN_LENGTH or codec == BARE_MP3:
            frames = _discard(sound, _UNKNOWN_LENGTH)
        elif frames and sound.format == "FLAC" and not _reaches_end(sound):
            raise BadDataError(f"truncated: it ends before the {frames:,} samples that it states")
        return AudioHeader(codec, sound.samplerate, sound.channels, frames)


def decode(path: str, layout: AudioInfo, start: int, frames: int) -> Audio:
    """Up to `frames` frames, as [frames, channels]."""
    with _opened(path) as sound:
        if (sound.samplerate, sound.channels) != (layout.sample_rate, layout.channels):
            raise changed("another sample rate or channel count")
        if layout.codec == SOUNDFILE and sound.frames not in (layout.frames, _UNKNOWN_LENGTH):
            raise changed(f"{sound.frames:,} samples, not {layout.frames:,}")
        if entry := _entry_point(sound, start):
            sound.seek(entry)
        _discard(sound, start - entry)
        dtype = np.int16 if sound.subtype in _FITS_INT16 else np.float32
        samples: Audio = sound.read(out=np.empty((frames, layout.channels), dtype))
        return samples


@contextmanager
def _opened(path: str) -> Iterator[_Sound]:
    try:
        with _Sound(path if sys.platform == "win32" else os.fsencode(path)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise BadDataError(f"damaged or unsupported audio ({error.error_string})") from error


def _entry_point(sound: _Sound, start: int) -> int:
    """Where to begin decoding, to get the right samples from `start` on."""
    rate: int = sound.samplerate
    if sound.subtype in _LOSSY:
        return start - _RUN_UP_SECONDS * rate if start > _WORTH_SEEKING_SECONDS * rate else 0
    return start if soundfile.SoundFile.seekable(sound) else 0


def _reaches_end(sound: _Sound) -> bool:
    try:
        sound.seek(sound.frames - 1)
        return len(sound.read(1)) == 1
    except soundfile.LibsndfileError:
        return False


def _discard(sound: _Sound, frames: int) -> int:
    """Decode up to `frames` frames, and count them."""
    done = 0
    while done < frames and (count := len(sound.read(min(_BLOCK, frames - done), "float32"))):
        done += count
        check_length(done, sound.samplerate)
    return done
