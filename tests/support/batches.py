"""Comparing batches."""

import hashlib

import numpy as np

from feeder import Loader


def numpy_loader(source, stream="train", **options):
    return Loader(source, stream, **{"output": "numpy", "timeout": 60} | options)


def summary(batch):
    """Equal for two batches only where every byte is."""
    hasher = hashlib.blake2b(digest_size=8)
    for name, value in (*batch.items(), ("repeated", batch.repeated)):
        array = np.asarray(value)
        hasher.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return batch.epoch, batch.step, tuple(batch.ids), hasher.hexdigest()


def run(loader, epochs=1):
    return [summary(batch) for _ in range(epochs) for batch in loader]


def unbroken(source, stream="train", epochs=1, **options):
    with numpy_loader(source, stream, **options) as loader:
        return run(loader, epochs)


def real_ids(batches):
    """The ids of the rows that are neither filler nor substitutes."""
    rows = (row for batch in batches for row in zip(batch.ids, batch.repeated, strict=True))
    return [id for id, repeated in rows if not repeated]
