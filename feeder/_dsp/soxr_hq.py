"""The HQ filter of soxr, run by soxr or by our own kernel, where the rates are in a simple ratio.

There soxr's stages add up to one linear filter. We measure it with impulses, so soxr stays the
authority, and results differ from its own by about 1e-6 of full scale.
"""

import functools
import itertools
import math
import threading
from fractions import Fraction
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Doubles, Floats
from feeder._dsp.arrays import PackedClips, alone, to_float
from feeder._dsp.kernel import blocks

# A speed drawn from a range gives a new ratio each time, which would not repay measuring. So only
# these are measured, and they are few enough to keep.
_USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_USUAL_RATIOS = {Fraction(*rates) for rates in itertools.permutations(_USUAL_RATES, 2)}
_MAX_SMALL_TERM = 25
_MAX_TERM, _MAX_FACTOR = 640, 6  # beyond either, blocks outgrow the cache

_REACH = 108  # samples at the lower rate, on either side; further out, weights are below rounding
_PROBES = 32  # channels of one call to soxr, each of which takes it some memory
_TOLERANCE = 2e-6  # for noise at full scale

_measuring = threading.Lock()


def length(samples: Any, from_rate: Any, to_rate: Any) -> Any:
    """For numbers and arrays alike."""
    return -(-samples * to_rate // from_rate)


def by_soxr(audio: Audio, from_rate: int, to_rate: int) -> Floats:
    """`length` is rounded up, soxr's to the nearest. Like librosa, we make that up with a zero."""
    out, size = _soxr(to_float(audio), from_rate, to_rate), length(audio.size, from_rate, to_rate)
    if len(out) >= size:
        return out[:size]
    return np.concatenate([out, np.zeros(size - len(out), np.float32)])


def by_kernel(
    clips: PackedClips, from_rate: int, to_rate: int, room: Floats | None = None
) -> PackedClips | None:
    """The same but for rounding, or None for an unusual ratio."""
    if (table := _filter(from_rate, to_rate)) is None:
        return None
    sizes = clips.spans[:, 1] - clips.spans[:, 0]
    lengths = length(sizes, from_rate, to_rate)
    out = blocks.apply(table, clips, lengths, room)
    is_made_up = sizes / (from_rate / to_rate) + 0.5 < lengths
    out.samples[out.spans[is_made_up, 1] - 1] = 0
    return out


@functools.lru_cache(maxsize=64)
def _filter(from_rate: int, to_rate: int) -> blocks.Filter | None:
    ratio = Fraction(int(from_rate), int(to_rate))
    low, high = sorted(ratio.as_integer_ratio())
    recurs = ratio in _USUAL_RATIOS or high <= _MAX_SMALL_TERM
    if not recurs or high > min(_MAX_TERM, _MAX_FACTOR * low) or not blocks.supports(low * high):
        return None
    with _measuring:
        return _measure(*ratio.as_integer_ratio())


@functools.cache
def _measure(inputs: int, outputs: int) -> blocks.Filter | None:
    """None if the result is not soxr's, as may be with another version of it."""
    shape = blocks.shape(inputs, outputs, math.ceil(_REACH * max(inputs / outputs, 1)))
    table = blocks.lay_out(shape, _response(shape), _opening(shape))
    noise = _noise(2**16)
    expected = _soxr(noise, inputs, outputs)
    ours = blocks.apply(table, alone(noise), np.array([len(expected)])).samples
    return table if np.abs(ours - expected).max() <= _TOLERANCE else None


def _response(shape: blocks.Shape) -> NDArray[np.complex128]:
    """The mean over impulses that soxr rounds differently, each amid a block of its own."""
    places = shape.inputs // 2 + np.arange(_PROBES)
    heights = np.linspace(0.55, 1, _PROBES, dtype=np.float32)
    impulses = np.eye(shape.inputs, _PROBES, -places[0], np.float32) * heights
    answers = _soxr(impulses, shape.inputs, shape.outputs).astype(np.float64) / heights
    advance = np.exp(2j * np.pi * np.outer(blocks.bins(shape), places) / shape.inputs)
    response: NDArray[np.complex128] = (np.fft.fft(answers, axis=0) * advance).mean(axis=1)
    return response


def _opening(shape: blocks.Shape) -> Doubles:
    """[samples, outputs]: how a clip's first outputs differ from what that response gives.

    One stage of soxr would ring ahead of the clip, but the next is not given that.
    """
    silence, delay = shape.inputs - shape.input_hop, shape.outputs - shape.output_hop

    def change(clips: Floats) -> Floats:
        prompt = _soxr(clips, shape.inputs, shape.outputs)
        delayed = _soxr(np.pad(clips, ((silence, 0), (0, 0))), shape.inputs, shape.outputs)
        return prompt[:delay] - delayed[delay : 2 * delay]

    changed = np.abs(change(_noise(shape.inputs, _PROBES))).max(axis=1) > _TOLERANCE / 2
    if not changed.any():
        return np.zeros((0, 0))
    outputs = int(np.flatnonzero(changed)[-1]) + 1
    samples = shape.before + outputs * shape.inputs // shape.outputs
    impulses = (np.eye(silence, _PROBES, -i, np.float32) for i in range(0, samples, _PROBES))
    return np.vstack([change(some)[:outputs].T for some in impulses], dtype=np.float64)


def _noise(*shape: int) -> Floats:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def _soxr(samples: Floats, from_rate: int, to_rate: int) -> Floats:
    out: Floats = soxr.resample(samples, from_rate, to_rate, quality="HQ")
    return out
