"""Corpora of NumPy files whose values say where they lie."""

import numpy as np

RATE, HOP = 16_000, 200


def make_arrays(folder, frames=(30, 41, 52, 9), bands=3):
    """Frame t of clip c holds 1000c + t + band/10, and its samples (1000c + t) / 2**16."""
    folder.mkdir(parents=True, exist_ok=True)
    for clip, count in enumerate(frames):
        steps = 1000 * clip + np.arange(count, dtype=np.float32)
        np.savez(
            folder / f"c{clip}.npz",
            mel=steps[:, None] + np.arange(bands, dtype=np.float32) / 10,
            pitch=steps,
            audio=np.repeat(steps, HOP) / 2**16,
            embedding=np.full(2, clip, np.float32),
            text="ab" * (clip + 1),
            language=("eng", "deu")[clip % 2],
            sample_rate=RATE,
            hop_length=HOP,
        )
    return folder


def stored_mel(folder, id):
    return np.load(folder / f"{id}.npz")["mel"].T
