"""The kernels of the default pitch tracker. They check no bounds and allocate nothing.

Column 0 of a frame's candidates is "unvoiced". The thresholds and costs are Praat's defaults.
"""

import math

import numpy as np

from feeder._core.arrays import Bytes, Floats, Floats2D, Ints

_SILENCE_THRESHOLD = 0.03  # This is a fraction of the clip's peak.
_VOICING_THRESHOLD = 0.45  # Above this autocorrelation, a loud frame is likely to be voiced.
_OCTAVE_BONUS = 0.01  # A periodic signal also repeats at every multiple of its period.
_OCTAVE_JUMP_COST = 0.35
_VOICING_CHANGE_COST = 0.14
_ABSENT = -1e9  # the strength of a column without a candidate


def cut_frames(
    audio: Floats, starts: Ints, window: Floats, out: Floats2D, loudness: Floats
) -> None:
    """Subtract each frame's mean and apply the window. Note the peak of its middle third."""
    length = len(window)
    for t in range(len(starts)):
        low = min(max(-starts[t], 0), length)
        high = max(min(len(audio) - starts[t], length), low)
        source = audio[max(starts[t], 0) :][: high - low]
        row = out[t]
        total = 0.0
        for i in range(len(source)):
            total += source[i]
        mean = total / max(len(source), 1)
        row[:low] = 0
        row[high:length] = 0
        target, taper = row[low:high], window[low:high]
        for i in range(len(source)):
            target[i] = (source[i] - mean) * taper[i]
        middle = row[length // 3 : length - length // 3]
        peak = 0.0
        for i in range(len(middle)):
            peak = max(peak, abs(middle[i]))
        loudness[t] = peak


def find_candidates(
    correlations: Floats2D,
    correction: Floats,
    loudness: Floats,
    lags_per_second: float,
    fmin: float,
    fmax: float,
    hertz: Floats2D,
    strengths: Floats2D,
) -> None:
    """Keep the strongest peaks of each frame's autocorrelation."""
    for t in range(len(hertz)):
        row, found, strength = correlations[t], hertz[t], strengths[t]
        found[:] = 0
        strength[:] = _ABSENT
        strength[0] = _VOICING_THRESHOLD + max(
            0.0, 2 - loudness[t] * (1 + _VOICING_THRESHOLD) / _SILENCE_THRESHOLD
        )
        if not row[0] > 1e-20:
            continue
        scale = 1 / row[0]
        for lag in range(len(correction)):
            row[lag] *= correction[lag] * scale
        for lag in range(max(int(lags_per_second / fmax), 1), len(correction) - 1):
            before, here, after = row[lag - 1], row[lag], row[lag + 1]
            if here < _VOICING_THRESHOLD / 2 or here <= before or here < after:
                continue
            slope = (after - before) / 2
            shift = slope / ((here - before) + (here - after))  # to the top of a parabola
            frequency = lags_per_second / (lag + shift)
            if not fmin <= frequency <= fmax:
                continue
            height = here + slope * shift / 2
            # More than 1 comes from a change of level within the window, not from periodicity.
            height = min(height, 1 / height) - _OCTAVE_BONUS * np.log2(fmax / frequency)
            weakest = 1
            for column in range(2, len(found)):
                if strength[column] < strength[weakest]:
                    weakest = column
            if height > strength[weakest]:
                found[weakest], strength[weakest] = frequency, height


def choose_path(
    hertz: Floats2D, strengths: Floats2D, weight: float, origins: Bytes, out: Floats
) -> None:
    """Find the path with the most strength minus `weight` times its transition costs (Viterbi)."""
    frames, columns = hertz.shape
    best_column = 0
    for t in range(frames):
        for column in range(columns):
            if t == 0 or strengths[t, column] == _ABSENT:
                continue
            best = -math.inf
            for origin in range(columns):
                if strengths[t - 1, origin] == _ABSENT:
                    continue
                if column and origin:
                    octaves = abs(np.log2(hertz[t, column] / hertz[t - 1, origin]))
                    cost = _OCTAVE_JUMP_COST * octaves
                else:
                    cost = _VOICING_CHANGE_COST if column or origin else 0.0
                # Totals are relative to the previous frame's best, or float32 fails on long clips.
                total = strengths[t - 1, origin] - strengths[t - 1, best_column] - weight * cost
                if total > best:
                    best = total
                    origins[t * columns + column] = origin
            strengths[t, column] += best
        best_column = 0
        for column in range(columns):
            if strengths[t, column] > strengths[t, best_column]:
                best_column = column
    for t in range(frames - 1, -1, -1):
        out[t] = hertz[t, best_column]
        best_column = origins[t * columns + best_column]
