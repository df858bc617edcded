"""Decoding through libsndfile: FLAC, MP3, Ogg, AIFF, SPHERE and compressed WAV."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

from feeder._corpus.audio.layout import (
    BARE_MP3,
    SOUNDFILE,
    Layout,
    Samples,
    Signal,
    Unreadable,
    changed,
    check_length,
)

_FITS_INT16 = frozenset({"PCM_16", "ULAW", "ALAW"})
_LOSSY = frozenset({"MPEG_LAYER_III", "VORBIS", "OPUS"})
_UNKNOWN_LENGTH = 2**63 - 1
_BLOCK = 1 << 16
# A lossy decoder needs a run-up after a seek before it gives the samples of an unbroken read.
_RUN_UP_SECONDS = 1


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, to where it already is. That is slow for
        # FLAC, fails at the end of a stream of unknown length, and upsets the MP3 decoder.
        return False


def measure(path: str, codec: bytes) -> Signal:
    with _opened(path) as sound:
        frames = sound.frames
        if frames == _UNKNOWN_LENGTH or codec == BARE_MP3:
            frames = _discard(sound, _UNKNOWN_LENGTH)
        elif frames and sound.format == "FLAC" and not _reaches_end(sound):
            raise Unreadable(f"truncated: it ends before the {frames:,} samples that it states")
        return Signal(codec, sound.samplerate, sound.channels, frames)


def decode(path: str, layout: Layout, start: int, frames: int) -> Samples:
    """Up to `frames` frames, as [frames, channels]."""
    with _opened(path) as sound:
        if (sound.samplerate, sound.channels) != (layout.sample_rate, layout.channels):
            raise changed("another sample rate or channel count")
        if layout.codec == SOUNDFILE and sound.frames not in (layout.frames, _UNKNOWN_LENGTH):
            raise changed(f"{sound.frames:,} samples, not {layout.frames:,}")
        subtype = sound.subtype
        run_up = min(start, _RUN_UP_SECONDS * layout.sample_rate) if subtype in _LOSSY else 0
        if start > run_up:
            sound.seek(start - run_up)
        _discard(sound, run_up)
        dtype = np.int16 if subtype in _FITS_INT16 else np.float32
        samples: Samples = sound.read(out=np.empty((frames, layout.channels), dtype))
        return samples


@contextmanager
def _opened(path: str) -> Iterator[_Sound]:
    try:
        with _Sound(path if sys.platform == "win32" else os.fsencode(path)) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"damaged or unsupported audio ({error.error_string})") from error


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
