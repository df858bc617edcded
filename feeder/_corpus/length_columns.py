"""Finds whole numbers that were read as speakers or texts, but state each clip's length.

`a.wav|2000|Go on.` may be speaker 2000, or two seconds. Only the audio can tell.
"""

from collections.abc import Callable

import numpy as np

from feeder._corpus.columns import Labels, Strings
from feeder._corpus.listing import Listing
from feeder._corpus.probing import Probes

_SAMPLE_ROWS = 1000
_UNITS_PER_SECOND = (1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_FEWEST_TO_CORRELATE = 20


def forget_lengths(listing: Listing, probes: Probes, default_speaker: str) -> None:
    """Empties the speakers or the texts, if they are lengths."""
    rows = len(listing)
    if _are_lengths(listing.speakers.name_of, probes):
        listing.speakers = Labels(np.zeros(rows, np.int32), Strings.of([default_speaker]))
    if _are_lengths(listing.texts.__getitem__, probes):
        listing.texts = Strings.of([""] * rows)


def _are_lengths(cell_of: Callable[[int], str], probes: Probes) -> bool:
    rows = np.flatnonzero(probes.frames > 0)[:_SAMPLE_ROWS]
    cells = list(map(cell_of, rows.tolist()))
    if not cells or not all(cell.isdecimal() and len(cell) < 16 for cell in cells):
        return False
    numbers = np.array(list(map(float, cells)))
    rates = probes.sample_rates[rows]
    seconds = probes.frames[rows] / rates
    for unit in (rates, *_UNITS_PER_SECOND):
        if np.isclose(numbers, seconds * unit, rtol=0.005, atol=1).mean() > 0.8:
            return True
    # In another unit, or measured before the audio was trimmed
    varied = min(len(np.unique(each)) for each in (numbers, seconds)) >= _FEWEST_TO_CORRELATE
    return bool(varied and np.median(numbers) >= 100 and np.corrcoef(numbers, seconds)[0, 1] > 0.95)
