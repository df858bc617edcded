"""Reads clips of any length in chunks, so that a whole corpus can be measured in bounded memory."""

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

FRAME_SECONDS = 0.02  # loudness is measured in frames of this length
SILENCE_DB = -60.0

_FRAMES_PER_CHUNK = 3000
_CHUNKS_PER_READ_WITHOUT_SEEKING = 10
_MAX_SAMPLES_PER_READ = 1 << 26
_ARRAY_VALUES_PER_CHUNK = 1 << 24
_MAX_THREADS = 16  # each thread holds a chunk and its features in memory

_Input = TypeVar("_Input")
_Result = TypeVar("_Result")


def audio_chunks(index: CorpusIndex, row: int) -> Iterator[Floats]:
    """Yields a clip's samples a minute at a time, with full scale at 1. No frame is split."""
    info, total = index.audio_info(row), index.frames.item(row)
    chunk_size = _FRAMES_PER_CHUNK * samples_per_frame(info.sample_rate)
    read_size = chunk_size
    if info.codec == FFMPEG:  # every read decodes from the start of the file, so make few reads
        chunks_that_fit = _MAX_SAMPLES_PER_READ // (chunk_size * info.channels)
        read_size *= max(1, min(_CHUNKS_PER_READ_WITHOUT_SEEKING, chunks_that_fit))
    for start in range(0, total, read_size):
        samples = index.read(row, start, min(start + read_size, total))
        for offset in range(0, len(samples), chunk_size):
            yield _as_floats(samples[offset : offset + chunk_size])


def array_chunks(array: ArrayReader, row: int) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields (first frame, chunk) of a clip's array, or nothing if the clip has no such array."""
    total = array.lengths.item(row)
    step = max(1, _ARRAY_VALUES_PER_CHUNK // max(1, math.prod(array.inner_shape)))
    for start in range(0, total, step):
        yield start, array.read(row, start, min(start + step, total))


def samples_per_frame(sample_rate: int) -> int:
    return max(1, round(FRAME_SECONDS * sample_rate))


def frame_levels(samples: Floats, sample_rate: int) -> Floats:
    """Returns each frame's loudness in dBFS. A constant offset does not count as sound."""
    size = samples_per_frame(sample_rate)
    frames = np.pad(samples, (0, -len(samples) % size), mode="edge").reshape(-1, size)
    power = frames.var(axis=1, dtype=np.float64)
    decibels: Floats = (10 * np.log10(np.maximum(power, 1e-12))).astype(np.float32)
    return decibels


def map_in_threads(
    function: Callable[[_Input], _Result], inputs: Iterable[_Input], workers: int
) -> Iterator[_Result]:
    """Yields results in order like `Executor.map`, but takes inputs only a little ahead of need."""
    workers = min(workers, _MAX_THREADS)
    pending: deque[Future[_Result]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="feeder-tools")
    try:
        for each in inputs:
            pending.append(pool.submit(function, each))
            if len(pending) > 8 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _as_floats(samples: Audio) -> Floats:
    return samples * np.float32(1 / 32768) if samples.dtype == np.int16 else samples
