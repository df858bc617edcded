"""Pitch in Hz for each frame of a spectrogram, from the tracker that the settings name."""

from importlib import metadata
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from feeder._core.arrays import Audio, Floats
from feeder._dsp import pitch_fast, pitch_praat
from feeder._dsp.arrays import to_float
from feeder._dsp.prosody import fill_unvoiced

_Hertz = Annotated[float, Meta(ge=20, le=4000)]


class PitchSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Which tracker to use, and the range in which it looks."""

    tracker: Literal["fast", "praat"] = "fast"
    fmin: _Hertz = 60.0
    fmax: _Hertz = 600.0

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
    """Pitch [frames] in Hz, or 0 where unvoiced, at samples `first_centre + t * hop_length`.

    `fill` bridges the unvoiced frames. Praat leaves out the frames whose window would pass an end
    of the clip, and those stay 0 even so.
    """
    samples = to_float(audio)
    if not np.isfinite(samples).all():
        raise ValueError("the audio holds NaN or infinity, so it has no pitch")
    out = np.zeros(frames, np.float32)
    if not (frames and len(samples)):
        return out
    band = settings.fmin, settings.fmax
    if settings.tracker == "praat":
        first, pitch = pitch_praat.track(samples, sample_rate, hop_length, first_centre, band)
    else:
        centres = (first_centre + hop_length * np.arange(frames)) / sample_rate
        first, pitch = 0, pitch_fast.track(samples, sample_rate, centres, band)
    if fill:
        pitch = fill_unvoiced(pitch)
    places = first + np.arange(len(pitch))
    inside = (places >= 0) & (places < frames)
    out[places[inside]] = pitch[inside]
    return out


def warm(settings: PitchSettings) -> None:
    """Compile or import the tracker now, so that the first clip neither waits nor fails for it."""
    (pitch_praat if settings.tracker == "praat" else pitch_fast).load()


def tracker_identity(settings: PitchSettings) -> str:
    """Text that changes when the same settings may give other values."""
    if settings.tracker == "fast":
        return f"fast {pitch_fast.VERSION}"
    try:
        return f"praat {metadata.version('praat-parselmouth')}"
    except metadata.PackageNotFoundError:
        raise pitch_praat.not_installed() from None
