"""Adds recorded noise to clips, and convolves them with room responses, for many clips at once.

All samples are float32. Span `i` of the noise or of the responses belongs to span `i` of the clips.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Doubles, Ints
from feeder._core.once import once
from feeder._dsp.arrays import PackedClips, Scratch, to_bytes
from feeder._dsp.mixing_tables import plan_convolution

# Few sizes, so that their plans can be kept and the clips of a chunk often share one.
_FFT_SIZES = np.sort(np.outer((2, 3), 2 ** np.arange(11, 40)).ravel())
# Longer blocks overlap less, but fit the processor's caches worse.
_BLOCK_PER_RESPONSE = 3


def mix(clips: PackedClips, noise: PackedClips, ratios: Doubles, starts: Ints) -> None:
    """Add noise to the clips in place, so that the rms of what is added is a ratio of the clip's.

    Each noise is read from its sample in `starts` on, and wraps around. Silent noise adds nothing.
    """
    assert len(clips.spans) == len(noise.spans) == len(ratios) == len(starts)
    assert clips.samples.flags.writeable
    ratios, starts = np.ascontiguousarray(ratios, float), np.ascontiguousarray(starts, np.int64)
    if not load_kernels().mix(*_checked(clips), *_checked(noise), ratios, starts):
        raise ValueError("the noise holds NaN or infinity, so its level cannot be measured")


def reverberate(clips: PackedClips, responses: PackedClips, scratch: Scratch) -> PackedClips:
    """Convolve each clip with its room response, and keep the clip's length and rms.

    The result is shifted back by the position of the response's largest absolute value, so it
    stays aligned with the clip. A silent response gives a copy of the clip.
    """
    assert len(clips.spans) == len(responses.spans)
    clips, responses, kernels = _checked(clips), _checked(responses), load_kernels()
    lengths, taps = clips.lengths, responses.lengths
    out = clips.empty_like(lengths, scratch)
    # A clip's FFT size must not depend on the rest of its chunk, since it affects the rounding.
    needed = np.minimum(_BLOCK_PER_RESPONSE * taps, taps + lengths // 2) + 2 * kernels.lanes
    sizes = _FFT_SIZES[_FFT_SIZES.searchsorted(needed)]
    buffer = scratch.floats(6 * int(sizes.max()))
    for size in set(sizes.tolist()):
        plan = plan_convolution(size // kernels.lanes)
        is_finite = kernels.reverberate(
            *(clips.samples, to_bytes(clips.samples)[0], clips.spans),
            *(responses.samples, to_bytes(responses.samples)[0], responses.spans),
            *(np.flatnonzero(sizes == size), plan, buffer, *out),
        )
        if not is_finite:
            raise ValueError("the room response holds NaN or infinity, so it has no peak")
    return out


def _checked(clips: PackedClips) -> PackedClips:
    """Check what the kernels rely on."""
    assert clips.samples.dtype == np.float32
    assert clips.samples.flags.c_contiguous
    return PackedClips(clips.samples, np.ascontiguousarray(clips.spans, np.int64))


class _MixingKernels(NamedTuple):
    """The compiled functions of mixing_kernel.py, and the number of floats in their vectors."""

    mix: Callable[..., bool]
    reverberate: Callable[..., bool]
    lanes: int


@once
def load_kernels() -> _MixingKernels:
    """Compile the kernels or read them from the cache. Numba is not imported until now."""
    from feeder._dsp import mixing_kernel
    from feeder._jit.compiler import compile_kernel
    from feeder._jit.vectors import LANES

    return _MixingKernels(
        compile_kernel(mixing_kernel.mix), compile_kernel(mixing_kernel.reverberate), LANES
    )
