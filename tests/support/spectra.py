"""Spectrograms the slow and obvious way, in double precision."""

import numpy as np


def power(audio, n_fft, hop, pad):
    """[bins, frames] of audio that is mirrored by `pad` at both ends."""
    padded = np.pad(np.asarray(audio, np.float64), pad, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, n_fft)[::hop]
    return np.abs(np.fft.rfft(frames * np.hanning(n_fft + 1)[:-1])).T ** 2


def bank(rate, n_fft, n_mels, **options):
    import librosa

    return librosa.filters.mel(sr=rate, n_fft=n_fft, n_mels=n_mels, **options)


def collate(rows, width=None, pad=0):
    """Rows side by side, padded on the right."""
    width = width or max(np.shape(row)[-1] for row in rows)
    batch = np.full((len(rows), *np.shape(rows[0])[:-1], width), pad, np.asarray(rows[0]).dtype)
    for place, row in enumerate(rows):
        batch[place, ..., : np.shape(row)[-1]] = row
    return batch
