"""Copies samples and frames: cuts crops from clips, and writes values into batch rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Floats, Ints
from feeder._core.once import once
from feeder._dsp.arrays import MAX_LANES, PackedClips, Scratch, check_row


def write_waveforms(packed: PackedClips, out: Floats, pad: float = 0.0) -> None:
    """Write each clip at full scale 1.0 to the start of its row of `out`, and `pad` after it."""
    check_row(out, out.shape[:1], 0)
    packed.run_kernel(load_kernels().write_waveforms, out, pad)


def copy_frames(values: NDArray[Any], out: NDArray[Any], first: int) -> None:
    """Copy `values` [..., frames] into `out[..., first:]`.

    NumPy is slow to transpose values that are stored frame after frame, so a kernel copies those.
    """
    frames = values.shape[-1]
    is_transposed = (
        values.ndim == 2 and min(values.shape) >= MAX_LANES and values.flags.f_contiguous
    )
    is_float = out.dtype == np.float32 and values.dtype in (np.float16, np.float32)
    if is_transposed and is_float and out.flags.c_contiguous and first >= 0:
        check_row(out, values.shape[:1], first + frames)
        data = values.T.reshape(-1).view(np.uint8)
        load_kernels().write_columns(data, values.itemsize == 2, frames, out, first)
    else:
        out[..., first : first + frames] = values


def copy_rows(values: Floats, out: NDArray[Any], rows: Ints) -> None:
    """Do `out[rows] = values`, with a kernel if `out` is a transposed float32 array."""
    is_transposed = out.ndim == 3 and out.swapaxes(1, 2).flags.c_contiguous
    fits_kernel = values.flags.c_contiguous and min(values.shape[1:]) >= MAX_LANES
    if is_transposed and fits_kernel and out.dtype == np.float32:
        assert values.shape[1:] == out.shape[1:]
        load_kernels().transpose_rows(values, out.swapaxes(1, 2), rows)
    else:
        out[rows] = values


def crop_clips(
    clips: PackedClips, starts: Ints, stops: Ints, reflects: bool, scratch: Scratch
) -> PackedClips:
    """Return samples [start, stop) of each clip. Outside it they are zero, or reflected."""
    if starts.min() < 0 or (stops > clips.lengths).any():
        return _copy_clips(clips, starts, stops, reflects, scratch)
    firsts = clips.spans[:, 0]
    return PackedClips(
        clips.samples, np.column_stack([firsts + starts, firsts + stops, clips.rows])
    )


def float_copy(clips: PackedClips, scratch: Scratch) -> PackedClips:
    """Return the clips as new float32 samples, which may be changed in place."""
    lengths = clips.lengths
    return _copy_clips(clips, 0 * lengths, lengths, False, scratch)


def _copy_clips(
    clips: PackedClips, starts: Ints, stops: Ints, reflects: bool, scratch: Scratch
) -> PackedClips:
    out = clips.empty_like(stops - starts, scratch)
    clips.run_kernel(load_kernels().copy_clips, np.ascontiguousarray(starts), reflects, *out)
    return out


def reflect_positions(positions: Ints, length: int) -> Ints:
    """Reflect positions into [0, length) without repeating an edge, as `numpy.pad` does."""
    period = max(2 * (length - 1), 1)
    return np.minimum(positions % period, -positions % period)


class _WaveformKernels(NamedTuple):
    """The compiled functions of waveform_kernel.py."""

    write_waveforms: Callable[..., bool]
    write_columns: Callable[..., None]
    transpose_rows: Callable[..., None]
    copy_clips: Callable[..., bool]


@once
def load_kernels() -> _WaveformKernels:
    """Compile the kernels or read them from the cache. Numba is not imported until now."""
    from feeder._dsp import waveform_kernel
    from feeder._jit.compiler import compile_kernel

    functions = (getattr(waveform_kernel, name) for name in _WaveformKernels._fields)
    return _WaveformKernels(*map(compile_kernel, functions))
