"""Streams of the recipes that read pattern folders, and what their batches are compared with."""

import numpy as np
import soundfile

from feeder._config.config import parse_config
from feeder._stream.catalog import StreamCatalog
from tests.support.corpora import settings


def served(recipe, corpus, format=None, **train):
    """Unlike `streams.stream`, it keeps the recipe's batch size."""
    values = settings(corpus, train={"recipe": recipe} | train)
    if format:
        values["corpora"]["main"]["format"] = format
    folder = next(iter(corpus.values())) if isinstance(corpus, dict) else corpus
    return StreamCatalog(parse_config(values, folder.parent, "config.toml")).latest["train"]


def as_tuple(batch):
    return tuple(name if isinstance(name, bool) else batch.values[name] for name in batch.order)


def assert_same(found, expected, atol=0):
    """Of one entry of a batch: its type, its shape and its values."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    if expected.dtype.kind == "U":
        assert found.tolist() == expected.tolist()
    else:
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def padded(rows, value, extra=0):
    width = max(np.shape(row)[-1] for row in rows) + extra
    edges = ([(0, 0)] * (np.ndim(row) - 1) + [(0, width - np.shape(row)[-1])] for row in rows)
    pairs = zip(rows, edges, strict=True)
    return np.stack([np.pad(row, edge, constant_values=value) for row, edge in pairs])


def fits(mel, frames):
    """By offset, each way to bring [D, T] to this length: any crop, or else one reflection."""
    spare = mel.shape[1] - frames
    if spare < 0:
        return {-1: np.pad(mel, [(0, 0), (-spare // 2, -(spare // 2))], "reflect")}
    return {offset: mel[:, offset : offset + frames] for offset in range(spare + 1)}


def windows(mel, count=5, frames=64, overlap=32):
    """By offset, each set of windows [count, D, frames] that a mel can give."""
    stride = frames - overlap
    return {
        offset: np.stack([part[:, k * stride : k * stride + frames] for k in range(count)])
        for offset, part in fits(mel, count * stride + overlap).items()
    }


def offset_of(found, choices):
    """Fails unless `found` is exactly one of them."""
    (offset,) = (offset for offset, choice in choices.items() if np.array_equal(found, choice))
    return offset


def write_tone(path, rate, hertz, seconds, silence=0.0):
    """A quiet tone with a little noise, between two silences."""
    times = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(hertz).normal(0, 0.002, len(times))
    samples = np.pad(0.2 * np.sin(2 * np.pi * hertz * times) + noise, int(silence * rate))
    soundfile.write(path, samples, rate, "FLOAT")
    return path
