"""Sample-rate conversion whose length is known beforehand, so that batches can be planned."""

from typing import overload

import numpy as np
import soxr

from feeder._dsp.arrays import Audio, Floats, Ints, to_float


@overload
def resampled_length(samples: int, from_rate: int, to_rate: int) -> int: ...
@overload
def resampled_length(samples: Ints, from_rate: int | Ints, to_rate: int | Ints) -> Ints: ...
@overload
def resampled_length(samples: int, from_rate: Ints, to_rate: int | Ints) -> Ints: ...
@overload
def resampled_length(samples: int, from_rate: int, to_rate: Ints) -> Ints: ...
def resampled_length(samples: int | Ints, from_rate: int | Ints, to_rate: int | Ints) -> int | Ints:
    """The length that `resample` gives: rounded up, as in librosa and torchaudio."""
    return -(-samples * to_rate // from_rate)


def resample(audio: Audio, from_rate: int, to_rate: int) -> Floats:
    """Resample with soxr's HQ filter. Float32 that needs no change is returned without a copy."""
    if from_rate <= 0 or to_rate <= 0:
        raise ValueError(f"from_rate={from_rate}, to_rate={to_rate}: both must be positive")
    samples = to_float(audio)
    if from_rate == to_rate or not len(samples):
        return samples
    length = resampled_length(len(samples), from_rate, to_rate)
    resampled: Floats = soxr.resample(samples, from_rate, to_rate, quality="HQ")
    if len(resampled) >= length:
        return resampled[:length]
    # soxr rounds its length to the nearest sample; librosa makes up the difference with zeros too.
    return np.concatenate([resampled, np.zeros(length - len(resampled), np.float32)])
