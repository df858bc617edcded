"""Writes the corpora that job/config.toml names. All platforms get the same bytes."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

# Each has a suffix, a subtype, a sample rate and a number of channels.
ENCODINGS = [
    ("wav", "PCM_16", 22_050, 1),
    ("wav", "PCM_24", 44_100, 2),
    ("flac", "PCM_16", 16_000, 1),
    ("flac", "PCM_24", 48_000, 2),
    ("mp3", "MPEG_LAYER_III", 44_100, 1),
    ("ogg", "OPUS", 48_000, 1),
]
# Windows's default encoding lacks most of these letters.
SPEAKERS = ["ann", "zoë", "민수", "Ольга"]


def write_corpora(folder: Path) -> None:
    rng = np.random.default_rng(0)
    lines = []
    for number in range(28):
        suffix, subtype, rate, channels = ENCODINGS[number % len(ENCODINGS)]
        speaker = SPEAKERS[number % len(SPEAKERS)]
        name = f"{speaker}/clip {number}.{suffix}"
        time = np.arange(int(rate * rng.uniform(0.4, 1)))[:, None] / rate
        tone = 0.3 * np.sin(2 * np.pi * rng.uniform(100, 400) * time)
        samples = tone + rng.uniform(-0.2, 0.2, (len(time), channels))
        _write_audio(folder / "speech" / name, samples, rate, subtype)
        lines.append(f"{name}|{speaker}|{speaker} says {number}.\n")
    (folder / "speech/list.txt").write_text("".join(lines[:24]), "utf-8")
    (folder / "more.txt").write_text("".join(lines[24:]), "utf-8")

    for number in range(2):
        noise = rng.uniform(-0.5, 0.5, 12_000 * (number + 1))
        _write_audio(folder / f"noises/{number}.flac", noise, 16_000, "PCM_16")
        response = noise[:2000] * np.exp(-np.arange(2000) / 300)
        _write_audio(folder / f"rooms/{number}.wav", response, 16_000, "FLOAT")

    (folder / "tokens").mkdir()
    for number in range(2):
        ids = [rng.integers(1000, size=rng.integers(3, 40)) for _ in range(20)]
        pq.write_table(pa.table({"input_ids": ids}), folder / f"tokens/{number}.parquet")


def _write_audio(path: Path, samples: np.ndarray, rate: int, subtype: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype)
