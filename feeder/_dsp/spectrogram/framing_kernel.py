"""The spectrogram kernel's first step: it pads the samples and arranges them in a grid.

Each column of the grid holds one hop: `grid[r, c]` is sample `c * hop + r`. Sample `q * hop + r` of
frames `t, t + 1, ...` is then the vector that starts at `grid[r, t + q]`. So each sample is
converted and transposed once, however many frames overlap it.
"""

from feeder._core.arrays import Bytes, Floats
from feeder._dsp.spectrogram.tables import FrameLayout
from feeder._dsp.waveform_kernel import (
    convert_sample,
    convert_samples,
    fill,
    load_sample,
    load_samples,
    sample_bytes,
)
from feeder._jit.compiler import native
from feeder._jit.transpose import transpose
from feeder._jit.vectors import LANES, Int, Pointer, loop, switch, vector_code


@native
def fill_grid(
    audio: Bytes,
    is_int16: bool,
    first_frame: int,
    frames: int,
    framing: FrameLayout,
    segment: Floats,
    grid: Floats,
) -> None:
    """Fill `grid` with the samples of `frames` frames, from `first_frame` on."""
    samples = len(audio) // sample_bytes(is_int16)
    size = LANES * framing.hop
    for column in range(0, frames + framing.overlap, LANES):
        first = (first_frame + column) * framing.hop - framing.pad_before - framing.silence
        if first >= 0 and first + size + LANES <= samples:  # The last tile reads past `size`.
            _transpose_hops(audio, is_int16, first, framing.hop, grid[column:], framing.stride)
        else:
            _fill_padded_segment(audio, is_int16, first, framing, segment[:size])
            _transpose_hops(segment, False, 0, framing.hop, grid[column:], framing.stride)


@native
def _fill_padded_segment(
    audio: Bytes, is_int16: bool, first: int, framing: FrameLayout, segment: Floats
) -> None:
    """Fill `segment` with the samples from `first` on, and with padding beyond the clip's ends."""
    samples = len(audio) // sample_bytes(is_int16)
    start = min(max(-first, 0), len(segment))
    stop = min(max(samples - first, start), len(segment))
    fill(segment, 0, start, 0.0)
    convert_samples(audio, is_int16, first + start, segment[start:stop])
    fill(segment, stop, len(segment), 0.0)
    if framing.reflect:
        _reflect(audio, is_int16, first, framing, segment)


@native
def _reflect(
    audio: Bytes, is_int16: bool, first: int, framing: FrameLayout, segment: Floats
) -> None:
    """Write the reflected padding that falls within `segment`, which starts at sample `first`."""
    samples = len(audio) // sample_bytes(is_int16)
    # Positions count from the start of the leading silence, which is reflected with the clip.
    origin = first + framing.silence
    last = samples + 2 * framing.silence - 1
    period = max(2 * last, 1)
    for start, stop in ((-framing.pad_before, 0), (last + 1, last + 1 + framing.pad_after)):
        low, high = max(start, origin), min(stop, origin + len(segment))
        # Nearly always there is no added silence, and one reflection is enough.
        if not framing.silence and max(framing.pad_before, framing.pad_after) <= last:
            mirror = 2 * last if start > 0 else 0
            _convert_backwards(audio, is_int16, mirror - low, segment, low - origin, high - low)
            continue
        for position in range(low, high):
            phase = abs(position)
            if phase >= period:  # The padding is longer than the clip, so it reflects again.
                phase %= period
            source = min(phase, period - phase) - framing.silence
            if 0 <= source < samples:
                convert_sample(audio, is_int16, source, segment, position - origin)


@vector_code
def _convert_backwards(
    audio: Pointer, is_int16: Int, first: Int, target: Pointer, start: Int, count: Int
) -> None:
    for int16 in switch(is_int16, (False, True)):
        for i in loop(0, count):
            (target + start + i).store_one(load_sample(audio, int16, first - i))


@vector_code
def _transpose_hops(
    audio: Pointer, is_int16: Int, first: Int, hop: Int, grid: Pointer, stride: Int
) -> None:
    """Transpose the `LANES` hops from sample `first` on into as many columns of the grid."""
    for int16 in switch(is_int16, (False, True)):
        for row in loop(0, hop, LANES):
            tile = [load_samples(audio, int16, first + row + hop * lane) for lane in range(LANES)]
            for i, vector in enumerate(transpose(tile)):
                (grid + row * stride + stride * i).store(vector)
