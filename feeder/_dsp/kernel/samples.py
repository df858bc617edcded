"""Audio -> a grid of padded float samples, in which consecutive frames lie side by side.

Each column of the grid holds one hop: `grid[r, c]` is sample `c * hop + r`. Sample `q * hop + r`
of frames `t, t + 1, ...` is then the vector that starts at `grid[r, t + q]`. So each sample is
converted and transposed once, however many frames overlap it.
"""

from feeder._core.arrays import Bytes, Floats
from feeder._dsp.arrays import INT16_SCALE
from feeder._dsp.kernel.rows import fill
from feeder._dsp.kernel.tables import Framing
from feeder._dsp.kernel.transposing import transpose
from feeder._jit.compiler import native
from feeder._jit.vectors import (
    FLOAT32,
    INT16,
    LANES,
    Int,
    Pointer,
    Variable,
    Vector,
    loop,
    switch,
    vector_code,
)


@native
def sample_bytes(is_int16: bool) -> int:
    return 2 if is_int16 else 4


@native
def convert(audio: Bytes, is_int16: bool, first: int, target: Floats) -> None:
    """Fill `target` with the samples from `first` on, which must all exist."""
    whole = len(target) - len(target) % LANES
    _convert_vectors(audio, is_int16, first, target, whole)
    for i in range(whole, len(target)):
        _convert_one(audio, is_int16, first + i, target, i)


@native
def emphasise(audio: Bytes, is_int16: bool, coefficient: float, target: Floats) -> None:
    """Fill `target` with each sample less `coefficient` times the one before it."""
    convert(audio, is_int16, 0, target)
    _subtract_previous(target, len(target), coefficient)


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
    samples = len(audio) // sample_bytes(is_int16)
    size = LANES * framing.hop
    for column in range(0, frames + framing.overlap, LANES):
        first = (first_frame + column) * framing.hop - framing.edge - framing.silence
        if first >= 0 and first + size + LANES <= samples:  # the last tile reads past its strip
            _transpose_hops(audio, is_int16, first, framing.hop, grid[column:], framing.pitch)
        else:
            _fill_strip(audio, is_int16, first, framing, strip[:size])
            _transpose_hops(strip, False, 0, framing.hop, grid[column:], framing.pitch)


@native
def _fill_strip(audio: Bytes, is_int16: bool, first: int, framing: Framing, strip: Floats) -> None:
    """Fill `strip` with the samples from `first` on, making up those beyond the clip's ends."""
    samples = len(audio) // sample_bytes(is_int16)
    start = min(max(-first, 0), len(strip))
    stop = min(max(samples - first, start), len(strip))
    fill(strip, 0, start, 0.0)
    convert(audio, is_int16, first + start, strip[start:stop])
    fill(strip, stop, len(strip), 0.0)
    if framing.reflect:
        _reflect(audio, is_int16, first, framing, strip)


@native
def _reflect(audio: Bytes, is_int16: bool, first: int, framing: Framing, strip: Floats) -> None:
    """Fill the parts of the edges that fall in `strip`, which starts at sample `first`."""
    samples = len(audio) // sample_bytes(is_int16)
    # Positions count from the start of the leading silence, since the mirrors stand outside it.
    origin = first + framing.silence
    last = samples + 2 * framing.silence - 1
    period = max(2 * last, 1)
    for start, stop in ((-framing.edge, 0), (last + 1, last + 1 + framing.end)):
        low, high = max(start, origin), min(stop, origin + len(strip))
        if not framing.silence and max(framing.edge, framing.end) <= last:  # as nearly always
            mirror = 2 * last if start > 0 else 0
            _convert_backwards(audio, is_int16, mirror - low, strip, low - origin, high - low)
            continue
        for position in range(low, high):
            phase = abs(position)
            if phase >= period:  # the clip is shorter than the edge, so the reflection bounces
                phase %= period
            source = min(phase, period - phase) - framing.silence
            if 0 <= source < samples:
                _convert_one(audio, is_int16, source, strip, position - origin)


@vector_code
def _convert_vectors(
    audio: Pointer, is_int16: Int, first: Int, target: Pointer, count: Int
) -> None:
    for int16 in switch(is_int16, (False, True)):
        for i in loop(0, count, LANES):
            (target + i).store(_read(audio, int16, first + i))


@vector_code
def _convert_backwards(
    audio: Pointer, is_int16: Int, first: Int, target: Pointer, start: Int, count: Int
) -> None:
    for int16 in switch(is_int16, (False, True)):
        for i in loop(0, count):
            (target + start + i).store_one(_read_one(audio, int16, first - i))


@vector_code
def _convert_one(audio: Pointer, is_int16: Int, source: Int, target: Pointer, index: Int) -> None:
    for int16 in switch(is_int16, (False, True)):
        (target + index).store_one(_read_one(audio, int16, source))


@vector_code
def _subtract_previous(samples: Pointer, count: Int, coefficient: Vector) -> None:
    previous = Variable(samples.builder)
    for i in loop(0, count, LANES):
        current = (samples + i).load_first(count - i)
        delayed = previous.get().shuffle(current, range(LANES - 1, 2 * LANES - 1))
        (samples + i).store_first(count - i, current - delayed * coefficient)
        previous.set(current)


@vector_code
def _transpose_hops(
    audio: Pointer, is_int16: Int, first: Int, hop: Int, grid: Pointer, pitch: Int
) -> None:
    """Turn the `LANES` hops from sample `first` on into as many columns."""
    for int16 in switch(is_int16, (False, True)):
        for row in loop(0, hop, LANES):
            tile = [_read(audio, int16, first + row + hop * lane) for lane in range(LANES)]
            for i, vector in enumerate(transpose(tile)):
                (grid + row * pitch + pitch * i).store(vector)


def _read(audio: Pointer, int16: int, first: Int) -> Vector:
    if int16:
        return (audio.of(INT16) + first).load() * INT16_SCALE
    return (audio.of(FLOAT32) + first).load()


def _read_one(audio: Pointer, int16: int, place: Int) -> Vector:
    if int16:
        return (audio.of(INT16) + place).broadcast() * INT16_SCALE
    return (audio.of(FLOAT32) + place).broadcast()
