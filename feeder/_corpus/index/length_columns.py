"""Detects a manifest column that was read as speakers or texts, but holds each clip's length.

In `a.wav|2000|Go on.`, the number may be speaker 2000, or two seconds. Only the audio can tell.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints

_ROWS_TO_CHECK = 1000
_UNITS_PER_SECOND = (1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_MIN_DISTINCT_VALUES = 20  # with fewer, a correlation means little


def holds_lengths(
    cell_of: Callable[[int], str], frames: Ints, sample_rates: NDArray[np.int32]
) -> bool:
    """Whether a column's cells are whole numbers that follow the lengths of the audio."""
    rows = np.flatnonzero(frames > 0)[:_ROWS_TO_CHECK]
    cells = list(map(cell_of, rows.tolist()))
    if not cells or not all(cell.isdecimal() and len(cell) < 16 for cell in cells):
        return False
    numbers = np.array(list(map(float, cells)))
    rates = sample_rates[rows]
    seconds = frames[rows] / rates
    for unit in (rates, *_UNITS_PER_SECOND):
        if np.isclose(numbers, seconds * unit, rtol=0.005, atol=1).mean() > 0.8:
            return True
    # The lengths may be in another unit, or from before the audio was trimmed.
    varied = min(len(np.unique(each)) for each in (numbers, seconds)) >= _MIN_DISTINCT_VALUES
    return bool(varied and np.median(numbers) >= 100 and np.corrcoef(numbers, seconds)[0, 1] > 0.95)
