"""The kernels of waveform.py, and the helpers with which other kernels read samples.

Audio arrives as bytes and an `is_int16` flag, so one compiled function reads int16 and float32.
"""

from typing import Any

from feeder._core.arrays import Bytes, Floats, Floats2D, Floats3D, Ints, Ints2D
from feeder._dsp.arrays import INT16_SCALE
from feeder._jit.compiler import native
from feeder._jit.transpose import transpose_tile
from feeder._jit.vectors import (
    FLOAT32,
    INT16,
    LANES,
    FloatVector,
    Int,
    Pointer,
    loop,
    switch,
    vector_code,
)

_CHUNK_FRAMES = 128  # Copying this many frames at a time stays within the level 2 cache.


def write_waveforms(audio: Bytes, is_int16: bool, spans: Ints2D, out: Floats2D, pad: float) -> bool:
    """Write each clip to its row of `out`, then `pad`. Return False if a span does not fit."""
    for i in range(len(spans)):
        samples = spans[i, 1] - spans[i, 0]
        if not span_fits(spans[i], len(audio) // sample_bytes(is_int16), samples, out.shape):
            return False
        row = out[spans[i, 2]]
        convert_samples(audio, is_int16, spans[i, 0], row[:samples])
        fill(row, samples, len(row), pad)
    return True


def write_columns(values: Bytes, is_float16: bool, frames: int, out: Floats2D, first: int) -> None:
    _transpose(values, is_float16, frames, out, first)


def transpose_rows(values: Floats3D, out: Floats3D, rows: Ints) -> None:
    for i in range(len(rows)):
        _transpose(values[i], False, values.shape[1], out[rows[i]], 0)


def copy_clips(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    starts: Ints,
    reflects: bool,
    out: Floats,
    out_spans: Ints2D,
) -> bool:
    """Fill each span of `out` from its clip's `starts` on. Return False if a span does not fit."""
    size = sample_bytes(is_int16)
    for i in range(len(spans)):
        if not 0 <= spans[i, 0] <= spans[i, 1] <= len(audio) // size:
            return False
        clip, start = audio[spans[i, 0] * size : spans[i, 1] * size], starts[i]
        target, samples = out[out_spans[i, 0] : out_spans[i, 1]], len(clip) // size
        fill_segment(clip, is_int16, start, target)
        period = max(2 * (samples - 1), 1)
        for j in range(len(target) if reflects and samples else 0):
            if not 0 <= start + j < samples:
                phase = (start + j) % period
                convert_sample(clip, is_int16, min(phase, period - phase), target, j)
    return True


@native
def _transpose(values: Any, is_float16: bool, frames: int, out: Floats2D, first: int) -> None:
    """Transpose `values` [frames, bins] into the columns of `out` from `first` on.

    There must be at least `LANES` frames and `LANES` bins.
    """
    bins, width = out.shape
    for chunk in range(0, frames, _CHUNK_FRAMES):
        for bin_ in range(0, bins, LANES):
            # The last tile of each axis overlaps the one before.
            row = min(bin_, bins - LANES)
            for frame in range(chunk, min(chunk + _CHUNK_FRAMES, frames), LANES):
                column = min(frame, frames - LANES)
                target = out[row][first + column :]
                transpose_tile(values, is_float16, column * bins + row, bins, target, width)


@native
def span_fits(span: Ints, samples: int, columns: int, shape: tuple[int, ...]) -> bool:
    """Check that a clip lies within the samples, and that an array of `shape` has room for it."""
    return bool(
        0 <= span[0] <= span[1] <= samples and 0 <= span[2] < shape[0] and columns <= shape[-1]
    )


@native
def sample_bytes(is_int16: bool) -> int:
    return 2 if is_int16 else 4


@native
def convert_samples(audio: Bytes, is_int16: bool, first: int, target: Floats) -> None:
    """Fill `target` with the samples from `first` on, as floats. They must all exist."""
    whole = len(target) - len(target) % LANES
    _convert_vectors(audio, is_int16, first, target, whole)
    for i in range(whole, len(target)):
        convert_sample(audio, is_int16, first + i, target, i)


@native
def fill_segment(audio: Bytes, is_int16: bool, first: int, segment: Floats) -> None:
    """Fill `segment` with the samples from `first` on, and with silence beyond the clip's ends."""
    start = min(max(-first, 0), len(segment))
    stop = min(max(len(audio) // sample_bytes(is_int16) - first, start), len(segment))
    fill(segment, 0, start, 0.0)
    convert_samples(audio, is_int16, first + start, segment[start:stop])
    fill(segment, stop, len(segment), 0.0)


@vector_code
def fill(row: Pointer, start: Int, stop: Int, value: FloatVector) -> None:
    for i in loop(start, stop, LANES):
        (row + i).store_first(stop - i, value)


@vector_code
def convert_sample(audio: Pointer, is_int16: Int, source: Int, target: Pointer, index: Int) -> None:
    for int16 in switch(is_int16, (False, True)):
        (target + index).store_one(load_sample(audio, int16, source))


def load_samples(audio: Pointer, int16: int, first: Int) -> FloatVector:
    """Load `LANES` samples at full scale 1.0, in vector code."""
    if int16:
        return (audio.cast(INT16) + first).load() * INT16_SCALE
    return (audio.cast(FLOAT32) + first).load()


def load_sample(audio: Pointer, int16: int, position: Int) -> FloatVector:
    """Load one sample into every lane at full scale 1.0, in vector code."""
    if int16:
        return (audio.cast(INT16) + position).broadcast() * INT16_SCALE
    return (audio.cast(FLOAT32) + position).broadcast()


@vector_code
def _convert_vectors(
    audio: Pointer, is_int16: Int, first: Int, target: Pointer, count: Int
) -> None:
    for int16 in switch(is_int16, (False, True)):
        for i in loop(0, count, LANES):
            (target + i).store(load_samples(audio, int16, first + i))
