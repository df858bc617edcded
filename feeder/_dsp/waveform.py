"""Samples as floats: into a batch row, or pre-emphasised."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Audio, Floats, Ints
from feeder._dsp import kernel
from feeder._dsp.arrays import PackedClips, alone, check_row, to_bytes, to_float
from feeder._dsp.kernel.tables import MAX_LANES


def write_waveform(audio: Audio, out: Floats, pad: float = 0.0) -> None:
    """Write `audio` at full scale 1.0 to the start of the 1-D row `out`, and `pad` after it."""
    check_row(out, (), len(audio))
    write_waveforms(alone(audio), out[None], pad)


def write_waveforms(packed: PackedClips, out: Floats, pad: float = 0.0) -> None:
    """`write_waveform` for each clip and its row of `out`, in one native call."""
    check_row(out, out.shape[:1], 0)
    packed.write_with(kernel.load().write_waveforms, out, pad)


def preemphasise(audio: Audio, coefficient: float) -> Floats:
    """`x[n] - coefficient * x[n - 1]` at full scale 1.0. The first sample stays as it is."""
    data, is_int16 = to_bytes(audio)
    out = np.empty(len(audio), np.float32)
    kernel.load().write_emphasised(data, is_int16, coefficient, out)
    return out


# MERGED: Where a clip's sound starts and stops.


_POWER_FLOOR = 1e-10


def trim_bounds(audio: Audio, top_db: float, frame_length: int, hop_length: int) -> tuple[int, int]:
    """The samples [start, stop) from the first to the last frame within `top_db` of the loudest.

    This is librosa's trim before 0.9, which reflects the ends. Digital silence is kept whole.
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


# MERGED: Stored values into a batch row.


def copy_frames(values: NDArray[Any], out: NDArray[Any], first: int) -> None:
    """Into `out[..., first:]`. Values that lie frame after frame are slow for NumPy to turn."""
    frames = values.shape[-1]
    is_turned = values.ndim == 2 and min(values.shape) >= MAX_LANES and values.flags.f_contiguous
    is_float = out.dtype == np.float32 and values.dtype in (np.float16, np.float32)
    if is_turned and is_float and out.flags.c_contiguous and first >= 0:
        check_row(out, values.shape[:1], first + frames)
        data = values.T.reshape(-1).view(np.uint8)
        kernel.load().write_columns(data, values.itemsize == 2, frames, out, first)
    else:
        out[..., first : first + frames] = values


def reflected(positions: Ints, length: int) -> Ints:
    """Positions folded into [0, length) without repeating an edge, as `numpy.pad` does."""
    period = max(2 * (length - 1), 1)
    return np.minimum(positions % period, -positions % period)
