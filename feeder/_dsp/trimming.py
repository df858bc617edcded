"""Where a clip's sound starts and stops."""

import numpy as np

from feeder._dsp.arrays import Audio, to_float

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
