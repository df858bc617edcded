"""Turns pitch and energy per frame into the values per token that FastSpeech models predict."""

import numpy as np

from feeder._core.arrays import Floats, Ints


def fill_unvoiced(pitch: Floats) -> Floats:
    """Interpolate linearly over zeros, and repeat the outermost voiced values to the ends."""
    voiced = np.flatnonzero(pitch)
    if not len(voiced):
        return np.zeros(len(pitch), np.float32)
    return np.interp(np.arange(len(pitch)), voiced, pitch[voiced]).astype(np.float32)


def average_per_token(values: Floats, durations: Ints, *, skip_zeros: bool = False) -> Floats:
    """Return the mean of each token's frames, or 0 where there is nothing to average."""
    if (durations < 0).any():
        raise ValueError(f"a duration is {durations.min()} frames, but none may be negative")
    if durations.sum() != len(values):
        raise ValueError(f"the durations add up to {durations.sum()} frames, not {len(values)}")
    tokens = len(durations)
    owners = np.repeat(np.arange(tokens), durations)
    sums = np.bincount(owners, values, tokens)
    counts = np.bincount(owners[values != 0], minlength=tokens) if skip_zeros else durations
    means: Floats = (sums / np.maximum(counts, 1)).astype(np.float32)
    return means


def divide_by_mean(values: Floats) -> Floats:
    """Scale values that are never negative so that those above 0 average 1."""
    present = values[values != 0]
    mean = present.mean(dtype=np.float64) if len(present) else 1.0
    return (values / mean).astype(np.float32)
