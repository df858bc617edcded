"""Sums of a field's values over audio that is already decoded, for its mean and deviation."""

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio
from feeder._dsp.resampling import resample
from feeder._features.audio import ClipAudio
from feeder._features.base import Feature
from feeder._features.kinds.spectrogram import SpectrogramFeature
from feeder._features.kinds.waveform import WaveformFeature
from feeder._features.stored import StoredFeature
from feeder._stream.stream import Stream

Signal = WaveformFeature | SpectrogramFeature
Moments = NDArray[np.float64]
"""Along the last axis: the count of values, their sum, and the sum of their squares."""


def audio_fields(stream: Stream) -> dict[str, Signal]:
    """The fields that are computed from the recordings."""
    builder = stream.builder
    signals = {
        n: _signal(feature) for n, feature in builder.features.items() if n in builder.fields
    }
    return {name: signal for name, signal in signals.items() if signal}


def _signal(feature: Feature) -> Signal | None:
    feature = feature.feature if isinstance(feature, StoredFeature) else feature
    if not isinstance(feature, WaveformFeature | SpectrogramFeature):
        return None
    samples = (
        feature.samples.feature if isinstance(feature.samples, StoredFeature) else feature.samples
    )
    return feature if isinstance(samples, ClipAudio) and not samples.column else None


def moments(fields: list[Signal], samples: Audio, sample_rate: int) -> Moments:
    """As [fields, 3], of the values that the daemon would serve for `samples`, less padding."""
    rates = {field.sample_rate or sample_rate for field in fields} - {sample_rate}
    audio = {rate: resample(samples, sample_rate, rate) for rate in rates}
    sums = np.zeros((len(fields), 3))
    for place, field in enumerate(fields):
        values = field.from_audio(audio.get(field.sample_rate or sample_rate, samples))
        squares = np.square(values, dtype=np.float64)
        sums[place] = values.size, values.sum(dtype=np.float64), squares.sum()
    return sums


def mean_and_std(sums: Moments) -> tuple[float, float]:
    count, total, squares = sums.tolist()
    mean = total / count
    return mean, max(squares / count - mean**2, 0) ** 0.5
