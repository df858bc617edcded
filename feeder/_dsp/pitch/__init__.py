"""Estimates the pitch (F0) of each spectrogram frame, with Feeder's own tracker or Praat's."""

from importlib import metadata
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from feeder._core.arrays import Audio, Floats
from feeder._dsp.arrays import to_float
from feeder._dsp.pitch import fast, praat
from feeder._dsp.prosody import fill_unvoiced

_Hertz = Annotated[float, Meta(ge=20, le=4000)]


class PitchSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of pitch tracking: which tracker to use, and its frequency range in Hz."""

    tracker: Literal["fast", "praat"] = "fast"
    """`"fast"` is Feeder's own autocorrelation tracker. `"praat"` needs the `praat` extra, which
    has the GPL licence, and tracks only one clip at a time in each process."""
    fmin: _Hertz = 60.0
    """The lowest pitch to search for, in Hz."""
    fmax: _Hertz = 600.0
    """The highest pitch to search for, in Hz."""

    def __post_init__(self) -> None:
        if self.fmin >= self.fmax:
            raise ValueError(f"fmin={self.fmin:g}: must be below fmax={self.fmax:g}")


def track_pitch(
    audio: Audio,
    *,
    sample_rate: int,
    hop_length: int,
    frames: int,
    first_centre: float,
    settings: PitchSettings,
    fill: bool = False,
) -> Floats:
    """Return the pitch [frames] in Hz, or 0 where a frame is unvoiced.

    Frame t is centred on sample `first_centre + t * hop_length`. `fill` interpolates over the
    unvoiced frames. Praat leaves out the frames whose window would pass an end of the clip, and
    those stay 0 even with `fill`.
    """
    samples = to_float(audio)
    if not np.isfinite(samples).all():
        raise ValueError("the audio holds NaN or infinity, so it has no pitch")
    out = np.zeros(frames, np.float32)
    if not (frames and len(samples)):
        return out
    band = settings.fmin, settings.fmax
    if settings.tracker == "praat":
        first, pitch = praat.track(samples, sample_rate, hop_length, first_centre, band)
    else:
        centres = (first_centre + hop_length * np.arange(frames)) / sample_rate
        first, pitch = 0, fast.track(samples, sample_rate, centres, band)
    if fill:
        pitch = fill_unvoiced(pitch)
    positions = first + np.arange(len(pitch))
    inside = (positions >= 0) & (positions < frames)
    out[positions[inside]] = pitch[inside]
    return out


def warm_up(settings: PitchSettings) -> None:
    """Compile or import the tracker now, so that the first clip neither waits nor fails for it."""
    (praat if settings.tracker == "praat" else fast).load()


def tracker_version(settings: PitchSettings) -> str:
    """Return a string that changes whenever the same settings may give other values."""
    if settings.tracker == "fast":
        return f"fast {fast.VERSION}"
    try:
        return f"praat {metadata.version('praat-parselmouth')}"
    except metadata.PackageNotFoundError:
        raise praat.not_installed_error() from None
