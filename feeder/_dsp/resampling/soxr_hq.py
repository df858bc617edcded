"""Resamples with soxr's HQ filter, either in soxr itself or in a faster kernel.

The kernel needs rates in a simple ratio, for which soxr's stages add up to one linear filter. That
filter is measured by passing impulses through soxr, so soxr remains the reference. The results
differ from soxr's by about 1e-6 of full scale.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Doubles, Floats, Ints
from feeder._core.once import once
from feeder._dsp.arrays import (
    NO_SCRATCH,
    PackedClips,
    Scratch,
    aligned_zeros,
    pack_clip,
    to_bytes,
    to_float,
)
from feeder._dsp.resampling import overlap_save
from feeder._dsp.resampling.overlap_save import BlockShape, OverlapSaveFilter

# A speed drawn from a range gives a new ratio each time, which is not worth measuring. So only
# these ratios and those of small integers are measured, and they are few enough to cache.
_USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_USUAL_RATIOS = {Fraction(*rates) for rates in itertools.permutations(_USUAL_RATES, 2)}
_MAX_SMALL_TERM = 25
_MAX_TERM, _MAX_FACTOR = 640, 6  # Beyond either limit, blocks outgrow the cache.

# Beyond this many samples on either side, at the lower rate, the weights are below rounding error.
_FILTER_REACH = 108
_IMPULSES = 32  # Each is a channel in one call to soxr, which needs memory for every channel.
_TOLERANCE = 2e-6  # The kernel may differ from soxr by this much, for noise at full scale.

_measure_lock = threading.Lock()
_thread_local = threading.local()


def length(samples: Any, from_rate: Any, to_rate: Any) -> Any:
    """Return the resampled length, rounded up. The arguments may be numbers or arrays."""
    return -(-samples * to_rate // from_rate)


def resample_with_soxr(audio: Audio, from_rate: int, to_rate: int) -> Floats:
    """Resample with soxr itself.

    soxr rounds the length to the nearest integer, but `length` rounds it up. As in librosa, a zero
    fills the gap.
    """
    out, size = _soxr(to_float(audio), from_rate, to_rate), length(audio.size, from_rate, to_rate)
    if len(out) >= size:
        return out[:size]
    return np.concatenate([out, np.zeros(size - len(out), np.float32)])


def resample_with_kernel(
    clips: PackedClips, from_rate: int, to_rate: int, scratch: Scratch
) -> PackedClips | None:
    """Resample as soxr does, apart from rounding. Return None for an unusual ratio of rates."""
    if (table := _find_filter(from_rate, to_rate)) is None:
        return None
    sizes = clips.lengths
    lengths = length(sizes, from_rate, to_rate)
    out = _apply_filter(table, clips, lengths, scratch)
    is_padded = sizes / (from_rate / to_rate) + 0.5 < lengths
    out.samples[out.spans[is_padded, 1] - 1] = 0
    return out


def _apply_filter(
    table: OverlapSaveFilter, clips: PackedClips, counts: Ints, scratch: Scratch = NO_SCRATCH
) -> PackedClips:
    """Compute the first `counts` outputs of each clip, as if silence lay around the clip."""
    size, points = overlap_save.scratch_size(table.shape), getattr(_thread_local, "points", ())
    if len(points) < size:
        points = _thread_local.points = aligned_zeros(size)
    out = clips.empty_like(counts, scratch)
    _load_kernel()(*to_bytes(clips.samples), clips.spans, table, points, *out)
    return out


@once
def _load_kernel() -> Callable[..., None]:
    from feeder._dsp.resampling import overlap_save_kernel
    from feeder._jit.compiler import compile_kernel

    return compile_kernel(overlap_save_kernel.filter_clips)


@functools.lru_cache(maxsize=64)
def _find_filter(from_rate: int, to_rate: int) -> OverlapSaveFilter | None:
    ratio = Fraction(int(from_rate), int(to_rate))
    low, high = sorted(ratio.as_integer_ratio())
    is_common = ratio in _USUAL_RATIOS or high <= _MAX_SMALL_TERM
    fits_cache = high <= min(_MAX_TERM, _MAX_FACTOR * low)
    if not (is_common and fits_cache and overlap_save.supports_fft_size(low * high)):
        return None
    with _measure_lock:
        return _measure_filter(*ratio.as_integer_ratio())


@functools.cache
def _measure_filter(inputs: int, outputs: int) -> OverlapSaveFilter | None:
    """Measure soxr's filter. Return None if it fails to match soxr, as other versions may."""
    reach = math.ceil(_FILTER_REACH * max(inputs / outputs, 1))
    shape = overlap_save.choose_shape(inputs, outputs, reach)
    table = overlap_save.make_filter(shape, _measure_response(shape), _measure_onset(shape))
    noise = _noise(2**16)
    expected = _soxr(noise, inputs, outputs)
    actual = _apply_filter(table, pack_clip(noise), np.array([len(expected)])).samples
    return table if np.abs(actual - expected).max() <= _TOLERANCE else None


def _measure_response(shape: BlockShape) -> NDArray[np.complex128]:
    """Return the frequency response, averaged over impulses that soxr rounds differently.

    Each impulse lies in the middle of a block of its own.
    """
    positions = shape.inputs // 2 + np.arange(_IMPULSES)
    heights = np.linspace(0.55, 1, _IMPULSES, dtype=np.float32)
    impulses = np.eye(shape.inputs, _IMPULSES, -positions[0], np.float32) * heights
    responses = _soxr(impulses, shape.inputs, shape.outputs).astype(np.float64) / heights
    frequencies = overlap_save.frequencies(shape)
    advance = np.exp(2j * np.pi * np.outer(frequencies, positions) / shape.inputs)
    response: NDArray[np.complex128] = (np.fft.fft(responses, axis=0) * advance).mean(axis=1)
    return response


def _measure_onset(shape: BlockShape) -> Doubles:
    """Return [samples, outputs]: how a clip's first outputs differ from the linear filter's.

    One stage of soxr would ring before the clip starts, but soxr does not pass that ringing to the
    next stage.
    """
    silence, delay = shape.inputs - shape.input_hop, shape.outputs - shape.output_hop

    def difference(clips: Floats) -> Floats:
        immediate = _soxr(clips, shape.inputs, shape.outputs)
        delayed = _soxr(np.pad(clips, ((silence, 0), (0, 0))), shape.inputs, shape.outputs)
        return immediate[:delay] - delayed[delay : 2 * delay]

    changed = np.abs(difference(_noise(shape.inputs, _IMPULSES))).max(axis=1) > _TOLERANCE / 2
    if not changed.any():
        return np.zeros((0, 0))
    outputs = int(np.flatnonzero(changed)[-1]) + 1
    samples = shape.before + outputs * shape.inputs // shape.outputs
    impulses = (np.eye(silence, _IMPULSES, -i, np.float32) for i in range(0, samples, _IMPULSES))
    return np.vstack([difference(group)[:outputs].T for group in impulses], dtype=np.float64)


def _noise(*shape: int) -> Floats:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def _soxr(samples: Floats, from_rate: int, to_rate: int) -> Floats:
    out: Floats = soxr.resample(samples, from_rate, to_rate, quality="HQ")
    return out
