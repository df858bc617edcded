"""Sums of a field's values over audio that is already decoded, for its mean and deviation."""

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Audio
from feeder._batch.tracks.base import Track
from feeder._batch.tracks.kept import Kept
from feeder._batch.tracks.samples import Recording
from feeder._batch.tracks.signals import Spectral, Waveform
from feeder._dsp import resample
from feeder._stream.stream import Stream

Signal = Waveform | Spectral
Moments = NDArray[np.float64]
"""Along the last axis: the count of values, their sum, and the sum of their squares."""


def audio_fields(stream: Stream) -> dict[str, Signal]:
    """The fields that are computed from the recordings."""
    builder = stream.builder
    signals = {n: _signal(track) for n, track in builder.tracks.items() if n in builder.fields}
    return {name: signal for name, signal in signals.items() if signal}


def _signal(track: Track) -> Signal | None:
    track = track.track if isinstance(track, Kept) else track
    if not isinstance(track, Waveform | Spectral):
        return None
    samples = track.samples.track if isinstance(track.samples, Kept) else track.samples
    return track if isinstance(samples, Recording) and not samples.column else None


def moments(fields: list[Signal], samples: Audio, sample_rate: int) -> Moments:
    """As [fields, 3], of the values that the daemon would serve for `samples`, less padding."""
    rates = {field.sample_rate or sample_rate for field in fields} - {sample_rate}
    audio = {rate: resample(samples, sample_rate, rate) for rate in rates}
    sums = np.zeros((len(fields), 3))
    for place, field in enumerate(fields):
        values = field.compute(audio.get(field.sample_rate or sample_rate, samples))
        squares = np.square(values, dtype=np.float64)
        sums[place] = values.size, values.sum(dtype=np.float64), squares.sum()
    return sums


def mean_and_std(sums: Moments) -> tuple[float, float]:
    count, total, squares = sums.tolist()
    mean = total / count
    return mean, max(squares / count - mean**2, 0) ** 0.5
