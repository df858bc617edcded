"""Stored values into a batch row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._dsp import kernel
from feeder._dsp.arrays import check_row
from feeder._dsp.kernel.tables import MAX_LANES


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
