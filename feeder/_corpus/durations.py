"""How long the clips are that have no audio file to measure."""

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.listing import Listing
from feeder._corpus.stored.refs import AUDIO, MEL, Timing
from feeder._corpus.stored.tables import lengths_of

NOMINAL = Timing(16_000, 160)
"""Where nothing states the timing, batches are still planned by length: 100 frames a second."""


def stated_signals(listing: Listing) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The samples and the sample rate of each row, by the best evidence that it has."""
    facts, columns = listing.facts, listing.arrays.columns
    timed_rate = next((timing.sample_rate for timing in facts.timing.values()), None)
    default_rate = facts.sample_rate or timed_rate or NOMINAL.sample_rate
    rates = np.where(listing.sample_rates > 0, listing.sample_rates, default_rate)
    samples = listing.samples
    if AUDIO in columns:
        lengths = lengths_of(columns[AUDIO], len(listing))
        samples = np.where(lengths >= 0, lengths, samples)

    def rank(name: str) -> tuple[bool, bool, bool, float]:
        """Without timing, an array of one length, such as an embedding, says least."""
        column = columns[name]
        is_fixed = bool(column.lengths.min() == column.lengths.max())
        return name not in facts.timing, name != MEL, is_fixed, -float(column.lengths.mean())

    for name in sorted(columns, key=rank):
        rate, hop = facts.timing.get(name, NOMINAL)
        lengths = lengths_of(columns[name], len(listing))
        estimate = np.ceil(lengths * (rates * float(hop) / rate)).clip(0, 1 << 62).astype(np.int64)
        samples = np.where((samples < 0) & (lengths >= 0), estimate, samples)
    return np.maximum(samples, 0), rates
