"""What the tests of the vocoders' recipes share."""

from pathlib import Path

import numpy as np
import pytest

from feeder._config.config import parse_config
from feeder._stream.catalog import StreamCatalog

HOP = 256


def open_stream(corpus, recipe, **settings):
    """`corpus` is a path, or the table of a corpus."""
    table = corpus if isinstance(corpus, dict) else {"path": corpus}
    config = {
        "corpora": {"main": table | {"path": str(table["path"])}},
        "streams": {"train": {"recipe": recipe, **settings}},
    }
    return StreamCatalog(parse_config(config, Path(), "config.toml")).latest["train"]


def as_tuple(batch):
    return tuple(batch.values[name] for name in batch.order)


def rows(*batches):
    """Each row's id, followed by its part of the tuple."""
    return [row for batch in batches for row in zip(batch.ids, *as_tuple(batch), strict=True)]


def start_frame(crop, audio):
    """The one frame at which `audio` holds `crop`."""
    starts = range(0, len(audio) - len(crop) + 1, HOP)
    (start,) = (s for s in starts if np.array_equal(audio[s : s + len(crop)], crop))
    return start // HOP


def centred(values, frames, context=0, per_frame=1, length=None):
    """Upstream's Segment of a short clip of `length` frames, with audio padded as the mel is."""
    left = (frames + 2 * context - (length or values.shape[-1])) // 2
    pads = [(0, 0)] * (values.ndim - 1) + [(left * per_frame, (frames + 2 * context) * per_frame)]
    return np.pad(values, pads, "reflect")[..., : (frames + 2 * context) * per_frame]


def bytes_read(work):
    """What this thread asks the system for during `work`, cached or not."""
    counters = Path("/proc/thread-self/io")
    if not counters.exists():
        pytest.skip("counting the bytes read needs Linux")
    work()  # Imports and compiled kernels are read only once.
    before = int(counters.read_text().split()[1])
    work()
    return int(counters.read_text().split()[1]) - before
