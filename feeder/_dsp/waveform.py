"""Simple operations on samples and frames: copying to batch rows, pre-emphasis and trimming."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Floats, Ints
from feeder._core.once import once
from feeder._dsp.arrays import MAX_LANES, PackedClips, check_row, pack_clip, to_bytes, to_float

_POWER_FLOOR = 1e-10


def write_waveform(audio: Audio, out: Floats, pad: float = 0.0) -> None:
    """Write `audio` at full scale 1.0 to the start of the 1-D row `out`, and `pad` after it."""
    check_row(out, (), len(audio))
    write_waveforms(pack_clip(audio), out[None], pad)


def write_waveforms(packed: PackedClips, out: Floats, pad: float = 0.0) -> None:
    """Do `write_waveform` for each clip and its row of `out`, in one native call."""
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


def preemphasise(audio: Audio, coefficient: float) -> Floats:
    """Return `x[n] - coefficient * x[n - 1]` at full scale 1.0. The first sample is unchanged."""
    data, is_int16 = to_bytes(audio)
    out = np.empty(len(audio), np.float32)
    load_kernels().write_preemphasised(data, is_int16, coefficient, out)
    return out


def trim_bounds(audio: Audio, top_db: float, frame_length: int, hop_length: int) -> tuple[int, int]:
    """Return the samples [start, stop) that remain when silence is trimmed from both ends.

    They reach from the first to the last frame within `top_db` of the loudest. This is librosa's
    trim before 0.9, which reflects the ends. Digital silence is kept whole.
    """
    if not (top_db > 0 and frame_length >= 1 and hop_length >= 1):
        raise ValueError(
            f"top_db={top_db}, frame_length={frame_length}, hop_length={hop_length}: "
            "all must be positive"
        )
    samples = to_float(audio)
    if not len(samples):
        return 0, 0
    squares = np.square(np.pad(samples, frame_length // 2, mode="reflect"), dtype=np.float64)
    sums = np.zeros(len(squares) + 1)
    np.cumsum(squares, out=sums[1:])
    if not np.isfinite(sums[-1]):
        raise ValueError("audio holds NaN or infinity, so it has no loudest frame to trim by")
    power = (sums[frame_length::hop_length] - sums[:-frame_length:hop_length]) / frame_length
    power = np.maximum(power, _POWER_FLOOR)
    loud = np.flatnonzero(10 * np.log10(power / power.max()) > -top_db)
    return int(loud[0]) * hop_length, min(len(samples), (int(loud[-1]) + 1) * hop_length)


def reflect_positions(positions: Ints, length: int) -> Ints:
    """Reflect positions into [0, length) without repeating an edge, as `numpy.pad` does."""
    period = max(2 * (length - 1), 1)
    return np.minimum(positions % period, -positions % period)


class _WaveformKernels(NamedTuple):
    """The compiled functions of waveform_kernel.py."""

    write_waveforms: Callable[..., bool]
    write_columns: Callable[..., None]
    write_preemphasised: Callable[..., None]


@once
def load_kernels() -> _WaveformKernels:
    """Compile the kernels or read them from the cache. Numba is not imported until now."""
    from feeder._dsp import waveform_kernel
    from feeder._jit.compiler import compile_kernel

    functions = (getattr(waveform_kernel, name) for name in _WaveformKernels._fields)
    return _WaveformKernels(*map(compile_kernel, functions))
