"""Resamples as `torchaudio.transforms.Resample` does by default, with a Hann-windowed sinc."""

import functools
import math

import numpy as np

from feeder._core.arrays import Ints
from feeder._dsp.resampling.polyphase_tables import PolyphaseFilter, make_filter

_ZERO_CROSSINGS = 6  # on each side of the filter's centre
_CUTOFF = 0.99  # as a share of the lower Nyquist frequency


def length(samples: int | Ints, from_rate: int | Ints, to_rate: int | Ints) -> Ints:
    """Return the number of samples that torchaudio gives.

    It rounds the exact number to float32 and then up, so a long clip may lose or gain a sample.
    """
    common = np.gcd(from_rate, to_rate)
    inputs, outputs = from_rate // common, to_rate // common
    rounded = np.ceil(np.asarray(samples * outputs / inputs, np.float32)).astype(np.int64)
    computed = (samples // inputs + 1) * outputs  # It has no more than these to cut from.
    return np.where(from_rate == to_rate, samples, np.minimum(rounded, computed))


@functools.lru_cache(maxsize=16)
def get_filter(from_rate: int, to_rate: int) -> PolyphaseFilter:
    """Return the filter. It works as if silence lay around a clip."""
    common = math.gcd(from_rate, to_rate)
    inputs, outputs = from_rate // common, to_rate // common
    bandwidth = _CUTOFF * min(outputs / inputs, 1)
    reach = math.ceil(_ZERO_CROSSINGS / bandwidth)

    # torchaudio rounds each output's place in the period to float32. Without the same rounding,
    # the samples would differ by 1e-5 between usual rates, and by much more between odd ones.
    phases = np.arange(outputs)
    places = (phases / outputs).astype(np.float32).astype(np.float64) * inputs
    offsets = phases * inputs // outputs - places
    crossings = bandwidth * (offsets[:, None] + np.arange(1 - reach, reach + 1))
    window = 0.5 + 0.5 * np.cos(np.pi * (crossings / _ZERO_CROSSINGS).clip(-1, 1))
    bank = bandwidth * np.sinc(crossings) * window
    return make_filter(
        inputs, outputs, lambda output: bank[output % outputs], before=reach - 1, mirrored=0
    )
