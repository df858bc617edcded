"""Audio -> a grid of padded float samples, in which consecutive frames lie side by side.

Each column of the grid holds one hop: `grid[r, c]` is sample `c * hop + r`. Sample `q * hop + r`
of frames `t, t + 1, ...` is then the vector that starts at `grid[r, t + q]`. So each sample is
converted and transposed once, however many frames overlap it.
"""

import numpy as np

from feeder._dsp.arrays import INT16_SCALE, Bytes, Floats
from feeder._dsp.kernel.compiler import native
from feeder._dsp.kernel.tables import Framing
from feeder._dsp.kernel.vectors import LANES, Array, Int, Vector, loop, switch, vector_code


@native
def count_samples(audio: Bytes, is_int16: bool) -> int:
    return len(audio) // (2 if is_int16 else 4)


@native
def convert(audio: Bytes, is_int16: bool, first: int, target: Floats) -> None:
    """Fill `target` with the samples from `first` on, which must all exist."""
    whole = len(target) - len(target) % LANES
    _convert_vectors(audio, is_int16, first, target, whole)
    for i in range(whole, len(target)):
        _convert_one(audio, is_int16, first + i, target, i)


@native
def fill_grid(
    audio: Bytes,
    is_int16: bool,
    first_frame: int,
    frames: int,
    framing: Framing,
    strip: Floats,
    grid: Floats,
) -> None:
    """Lay out the samples of `frames` frames, from `first_frame` on."""
    samples = count_samples(audio, is_int16)
    size = LANES * framing.hop
    for column in range(0, frames + framing.overlap, LANES):
        first = (first_frame + column) * framing.hop - framing.edge - framing.silence
        start = min(max(-first, 0), size)
        stop = min(max(samples - first, start), size)
        convert(audio, is_int16, first + start, strip[start:stop])
        if stop - start < size:
            _zero(strip[:start])
            _zero(strip[stop:size])
            if framing.reflect:
                _reflect(audio, is_int16, first, framing, strip[:size])
        _transpose_strip(strip, framing.hop, grid[column:], framing.pitch)


@native
def _zero(target: Floats) -> None:
    for i in range(len(target)):
        target[i] = np.float32(0)


@native
def _reflect(audio: Bytes, is_int16: bool, first: int, framing: Framing, strip: Floats) -> None:
    """Fill the parts of the edges that fall in `strip`, which starts at sample `first`."""
    samples = count_samples(audio, is_int16)
    # Positions count from the start of the leading silence, since the mirrors stand outside it.
    origin = first + framing.silence
    last = samples + 2 * framing.silence - 1
    period = max(2 * last, 1)
    for edge in (-framing.edge, last + 1):
        for position in range(max(edge, origin), min(edge + framing.edge, origin + len(strip))):
            phase = abs(position)
            if phase >= period:  # the clip is shorter than the edge, so the reflection bounces
                phase %= period
            source = min(phase, period - phase) - framing.silence
            if 0 <= source < samples:
                _convert_one(audio, is_int16, source, strip, position - origin)


@vector_code
def _convert_vectors(audio: Array, is_int16: Int, first: Int, target: Array, count: Int) -> None:
    for int16 in switch(is_int16, (False, True)):
        for i in loop(0, count, LANES):
            if int16:
                (target + i).store((audio + (first + i) * 2).load_int16() * INT16_SCALE)
            else:
                (target + i).store((audio + (first + i) * 4).load())


@vector_code
def _convert_one(audio: Array, is_int16: Int, source: Int, target: Array, index: Int) -> None:
    for int16 in switch(is_int16, (False, True)):
        if int16:
            (target + index).store_one((audio + source * 2).broadcast_int16() * INT16_SCALE)
        else:
            (target + index).store_one((audio + source * 4).broadcast())


@vector_code
def _transpose_strip(strip: Array, hop: Int, grid: Array, pitch: Int) -> None:
    """Turn `LANES` consecutive hops into as many columns."""
    for row in loop(0, hop, LANES):
        tile = _transpose([(strip + row + hop * lane).load() for lane in range(LANES)])
        for i, vector in enumerate(tile):
            (grid + row * pitch + pitch * i).store(vector)


def _transpose(tile: list[Vector]) -> list[Vector]:
    """Swap the off-diagonal blocks of the tile, for blocks of each size in turn."""
    block = LANES // 2
    while block:
        upper = [LANES + i - block if i & block else i for i in range(LANES)]
        lower = [LANES + i if i & block else i + block for i in range(LANES)]
        tile = [
            tile[i - block].shuffle(row, lower)
            if i & block
            else row.shuffle(tile[i + block], upper)
            for i, row in enumerate(tile)
        ]
        block //= 2
    return tile
