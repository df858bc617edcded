"""Writes audio files and manifests with known content."""

import numpy as np
import soundfile

RATE = 8000


def noise(seconds, seed=0, level=0.2, rate=RATE):
    return np.random.RandomState(seed).uniform(-level, level, round(seconds * rate))


def quiet(seconds, rate=RATE):
    return noise(seconds, seed=99, level=2e-4, rate=rate)


def save(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)
    return path


def make_list(folder, *clips, rate=RATE):
    """Writes 1.wav, 2.wav... and a manifest. A clip is (samples or seconds, rest of its line)."""
    lines = []
    for line, (audio, rest) in enumerate(clips, 1):
        samples = noise(audio, seed=line, rate=rate) if np.isscalar(audio) else audio
        save(folder / f"{line}.wav", samples, rate)
        lines.append(f"{line}.wav|{rest}\n")
    (folder / "list.txt").write_text("".join(lines), encoding="utf-8")
    return folder / "list.txt"


def damage(flac):
    """Overwrites the middle of a FLAC file, which only decoding notices."""
    data = bytearray(flac.read_bytes())
    data[len(data) // 3 : len(data) // 3 + 2000] = bytes(2000)
    flac.write_bytes(data)
