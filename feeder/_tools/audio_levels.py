"""Reading clips of any length in bounded memory, on several threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import FFMPEG
from feeder._core.arrays import Audio, Floats
from feeder._corpus.index.array_reader import ArrayReader
from feeder._corpus.index.index import CorpusIndex

FRAME_SECONDS = 0.02
SILENCE_DB = -60.0

_FRAMES_PER_PIECE = 3000
_PIECES_PER_READ_WITHOUT_SEEKING = 10
_MAX_SAMPLES_PER_READ = 1 << 26
_VALUES_PER_PIECE = 1 << 24
_MAX_THREADS = 16  # each holds a piece and its features


T = TypeVar("T")
R = TypeVar("R")


def frame_samples(sample_rate: int) -> int:
    return max(1, round(FRAME_SECONDS * sample_rate))


def pieces(index: CorpusIndex, row: int) -> Iterator[Floats]:
    """A clip a minute at a time, with full scale at 1. Pieces end where frames do."""
    layout, total = index.audio_info(row), index.frames.item(row)
    piece = _FRAMES_PER_PIECE * frame_samples(layout.sample_rate)
    step = piece
    if layout.codec == FFMPEG:  # every read decodes from the top of the file, so make few
        fitting = _MAX_SAMPLES_PER_READ // (piece * layout.channels)
        step *= max(1, min(_PIECES_PER_READ_WITHOUT_SEEKING, fitting))
    for start in range(0, total, step):
        samples = index.read(row, start, min(start + step, total))
        for at in range(0, len(samples), piece):
            yield _as_floats(samples[at : at + piece])


def array_pieces(array: ArrayReader, row: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """A clip's array in parts, each with its first frame. None, if the clip has no such array."""
    total = array.lengths.item(row)
    step = max(1, _VALUES_PER_PIECE // max(1, math.prod(array.inner_shape)))
    for start in range(0, total, step):
        yield start, array.read(row, start, min(start + step, total))


def levels(samples: Floats, sample_rate: int) -> Floats:
    """The loudness of each frame in dB below full scale. A constant offset is not sound."""
    size = frame_samples(sample_rate)
    frames = np.pad(samples, (0, -len(samples) % size), mode="edge").reshape(-1, size)
    power = frames.var(axis=1, dtype=np.float64)
    decibels: Floats = (10 * np.log10(np.maximum(power, 1e-12))).astype(np.float32)
    return decibels


def in_parallel(work: Callable[[T], R], tasks: Iterable[T], workers: int) -> Iterator[R]:
    """The results in order. Unlike `Executor.map`, this takes tasks only as it gets to them."""
    workers = min(workers, _MAX_THREADS)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feeder-review")
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 8 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _as_floats(samples: Audio) -> Floats:
    return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples
