"""Helpers that write small audio files and manifests, and check an index."""

import io
import json
import re
import struct
import zlib

import numpy as np
import soundfile

RATE = 16000


def noise(name, frames=1600):
    """Returns samples that differ by name and position, so that any misread shows."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return generator.integers(-20000, 20000, frames, dtype=np.int16)


def chirp(seconds, rate=RATE):
    """Returns a sweep, which survives lossy codecs and shows any shift in time."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * time * (200 + 800 * time / seconds))).astype(np.float32)


def encoded(samples, format="WAV", subtype=None, rate=RATE, endian=None):
    file = io.BytesIO()
    channels = samples.shape[1] if samples.ndim > 1 else 1
    with soundfile.SoundFile(file, "w", rate, channels, subtype, endian, format) as sound:
        for start in range(0, len(samples), 16384):  # larger blocks overflow the Vorbis encoder
            sound.write(samples[start : start + 16384])
    return file.getvalue()


def chunk(name, data, size=None):
    return name + struct.pack("<I", len(data) if size is None else size) + data


def riff(*chunks):
    return chunk(b"RIFF", b"WAVE" + b"".join(chunks))


def fmt(rate=RATE, channels=1, bits=16):
    block = channels * ((bits + 7) // 8)
    return chunk(b"fmt ", struct.pack("<HHIIHH", 1, channels, rate, rate * block, block, bits))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_clips(folder, *paths, frames=1600):
    """Each file holds the `noise` of its name without the suffix."""
    for path in map(folder.joinpath, paths):
        format = "FLAC" if path.suffix == ".flac" else "WAV"
        write(path, encoded(noise(path.stem, frames), format))


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def clips(index):
    return [(index.ids[i], index.speakers.name_of(i), index.texts[i]) for i in range(len(index))]


def suggested_columns(error):
    """Returns each `columns` setting that an error offers, as a config would give it."""
    return [tuple(json.loads(x)) for x in re.findall(r"columns = (\[.*?\])", str(error.value))]


def assert_holds(index, *expected):
    """Checks that the index has exactly these clips: arrays, or names of whole `noise` files."""
    assert len(index) == len(expected)
    for row, each in enumerate(expected):
        samples = noise(each) if isinstance(each, str) else each
        np.testing.assert_array_equal(index.read(row), samples, strict=True)


def assert_skips(index, *expected):
    """Checks that exactly these were left out: pairs of a line and a part of the cause."""
    assert [each.line for each in index.skipped] == [line for line, _ in expected]
    for found, (_, cause) in zip(index.skipped, expected, strict=True):
        assert cause in found.cause
