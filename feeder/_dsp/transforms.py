"""Gain, pre-emphasis, noise, trimming and SpecAugment's masks, for many clips at once.

The clips are float32, and are changed in place. A seed gives the random numbers that
`np.random.default_rng(seed)` would.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Doubles, Floats, Ints, UInt64s
from feeder._core.once import once
from feeder._dsp.arrays import PackedClips, Scratch


class MaskLimits(NamedTuple):
    """The number of masks along one axis, and their greatest width, also as a share of it."""

    masks: int
    width: int
    share: float = 1


def uniform(seeds: UInt64s, count: int) -> Doubles:
    """Return [seeds, count]: each seed's first numbers from [0, 1)."""
    out = np.empty((len(seeds), count))
    load_kernels().write_uniform(seeds, _seed_pool(), out)
    return out


def normal(seeds: UInt64s, shape: tuple[int, ...]) -> Floats:
    """Return [seeds, *shape]: each seed's first numbers from the standard normal distribution."""
    out = np.empty((len(seeds), math.prod(shape)), np.float32)
    load_kernels().write_normal(seeds, _seed_pool(), out)
    return out.reshape(len(seeds), *shape)


def scale(clips: PackedClips, gains: Doubles, normalises_peak: bool) -> None:
    load_kernels().scale(*_floats(clips), gains.astype(np.float32), normalises_peak)


def preemphasise(clips: PackedClips, coefficient: float) -> None:
    """Give `x[n] - coefficient * x[n - 1]`. The first sample is unchanged."""
    load_kernels().preemphasise(*_floats(clips), coefficient)


def add_noise(
    clips: PackedClips, ratios: Doubles, seeds: UInt64s, skipped: int, scratch: Scratch
) -> None:
    """Add white noise whose norm is a ratio of the clip's. `skipped` numbers are already used."""
    noise = scratch.floats(int(clips.lengths.max()))
    load_kernels().add_noise(*_floats(clips), ratios, seeds, skipped, _seed_pool(), noise)


def trim(clips: PackedClips, top_db: float, frame_length: int, hop_length: int) -> PackedClips:
    """Keep each clip from its first to its last frame within `top_db` of the loudest.

    This is librosa's trim before 0.9, which reflects the ends. Digital silence is kept whole.
    """
    if not (top_db > 0 and frame_length >= 1 and hop_length >= 1):
        raise ValueError(
            f"top_db={top_db}, frame_length={frame_length}, hop_length={hop_length}: "
            "all must be positive"
        )
    trimmed = PackedClips(clips.samples, clips.spans.copy())
    powers = np.empty(int(clips.lengths.max()) // hop_length + 1)
    threshold = np.array([-top_db], np.float64)
    if not load_kernels().trim(*_floats(trimmed), threshold, frame_length, hop_length, powers):
        raise ValueError("audio holds NaN or infinity, so its silence cannot be trimmed")
    return trimmed


def apply_masks(
    rows: NDArray[Any],
    lengths: Ints,
    seeds: UInt64s,
    time: MaskLimits,
    frequency: MaskLimits,
    value: float | None,
) -> None:
    """Mask the unpadded part of `rows` [rows, ..., bands, frames], with `value` or its mean."""
    count, *inner, width = rows.shape
    frames = np.zeros((count, width), np.uint8)
    bands = np.zeros((count, inner[-1] if inner else 0), np.uint8)
    widest = np.minimum(time.width, (time.share * lengths).astype(np.int64))
    load_kernels().choose_masks(
        *(seeds, _seed_pool(), np.ascontiguousarray(lengths), widest, time.masks, frames),
        *(frequency.width, frequency.masks, bands, np.empty(max(time.masks, frequency.masks), int)),
    )
    is_valid = np.arange(width) < lengths[:, None]
    if value is None:
        sums = rows.sum(axis=tuple(range(1, rows.ndim - 1)), dtype=np.float32)
        totals = sums.sum(axis=1, dtype=np.float64, where=is_valid)
        values = (totals / np.maximum(lengths * math.prod(inner), 1)).astype(np.float32)
    else:
        values = np.full(count, value)
    values = values.astype(rows.dtype).reshape(count, *[1] * len(inner))
    row, frame = frames.view(bool).nonzero()
    rows[row, ..., frame] = values[row]
    if inner:
        row, band = bands.view(bool).nonzero()
        is_valid = is_valid.reshape(*values.shape[:-1], width)
        rows[row, ..., band, :] = np.where(is_valid[row], values[row], rows[row, ..., band, :])


def _floats(clips: PackedClips) -> PackedClips:
    """Check what the kernels rely on."""
    samples = clips.samples
    assert samples.dtype == np.float32
    assert samples.flags.c_contiguous
    assert samples.flags.writeable
    return clips


def _seed_pool() -> UInt64s:
    return np.empty(8, np.uint64)


class _TransformKernels(NamedTuple):
    """The compiled functions of transforms_kernel.py."""

    write_uniform: Callable[..., None]
    write_normal: Callable[..., None]
    scale: Callable[..., None]
    preemphasise: Callable[..., None]
    add_noise: Callable[..., None]
    trim: Callable[..., bool]
    choose_masks: Callable[..., None]


@once
def load_kernels() -> _TransformKernels:
    """Compile the kernels or read them from the cache. Numba is not imported until now."""
    from feeder._dsp import transforms_kernel
    from feeder._jit.compiler import compile_kernel

    functions = (getattr(transforms_kernel, name) for name in _TransformKernels._fields)
    return _TransformKernels(*map(compile_kernel, functions))
