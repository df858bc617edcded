"""The kernel's entry points. Each is compiled once, for the types that it is annotated with."""

from feeder._core.arrays import Bytes, Floats, Floats2D, Ints, Ints2D
from feeder._dsp.kernel import rows
from feeder._dsp.kernel.butterflies import POINT
from feeder._dsp.kernel.fft import transform
from feeder._dsp.kernel.samples import convert, emphasise, fill_grid, sample_bytes
from feeder._dsp.kernel.tables import (
    RUN_FRAMES,
    STAGE_PITCH,
    Buffers,
    Fft,
    Framing,
    Levels,
    Target,
    count_frames,
)
from feeder._dsp.kernel.transposing import turn_tile
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES

_count_frames = native(count_frames)


def write_spectrograms(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    framing: Framing,
    fft: Fft,
    buffers: Buffers,
    first: Target,
    last: Target,
    count: int,
) -> bool:
    """One spectrogram of each clip, or with a `count` of 2, two from the same transform."""
    size, targets = sample_bytes(is_int16), (first, last)
    for i in range(len(spans)):
        clip, row = audio[spans[i, 0] * size : spans[i, 1] * size], spans[i, 2]
        frames = _count_frames(len(clip) // size, framing)
        for target in targets:
            if not _fits(spans[i], len(audio) // size, frames, target.out.shape):
                return False
        _write_clip(clip, is_int16, frames, framing, fft, buffers, targets, count, row)
        for n in range(count):
            _finish(targets[n].out[row], frames, targets[n].pad, targets[n].levels)
    return True


def write_waveforms(audio: Bytes, is_int16: bool, spans: Ints2D, out: Floats2D, pad: float) -> bool:
    for i in range(len(spans)):
        samples = spans[i, 1] - spans[i, 0]
        if not _fits(spans[i], len(audio) // sample_bytes(is_int16), samples, out.shape):
            return False
        row = out[spans[i, 2]]
        convert(audio, is_int16, spans[i, 0], row[:samples])
        rows.fill(row, samples, len(row), pad)
    return True


def write_columns(values: Bytes, is_half: bool, frames: int, out: Floats2D, first: int) -> None:
    """[frames, bins] into the columns of `out` from `first` on. Both sizes are `LANES` or more."""
    bins, width = out.shape
    for run in range(0, frames, RUN_FRAMES):
        for bin_ in range(0, bins, LANES):
            # The last tile of each axis overlaps the one before.
            row = min(bin_, bins - LANES)
            for frame in range(run, min(run + RUN_FRAMES, frames), LANES):
                column = min(frame, frames - LANES)
                target = out[row][first + column :]
                turn_tile(values, is_half, column * bins + row, bins, target, width)


def write_emphasised(audio: Bytes, is_int16: bool, coefficient: float, out: Floats) -> None:
    emphasise(audio, is_int16, coefficient, out)


def finish_rows(out: Floats2D, frames: int, pad: float, levels: Levels) -> None:
    _finish(out, frames, pad, levels)


@native
def _fits(span: Ints, samples: int, columns: int, shape: tuple[int, ...]) -> bool:
    return bool(
        0 <= span[0] <= span[1] <= samples and 0 <= span[2] < shape[0] and columns <= shape[-1]
    )


@native
def _write_clip(
    clip: Bytes,
    is_int16: bool,
    frames: int,
    framing: Framing,
    fft: Fft,
    buffers: Buffers,
    targets: tuple[Target, Target],
    count: int,
    row: int,
) -> None:
    strip, grid, points, stage = buffers
    hop_bytes = framing.hop * sample_bytes(is_int16)
    for first in range(0, frames, RUN_FRAMES):
        run = min(RUN_FRAMES, frames - first)
        fill_grid(clip, is_int16, first, run, framing, strip, grid)
        for column in range(0, run, LANES):
            frame = first + column
            bins, stride = (stage[column:], STAGE_PITCH) if len(stage) else (points, POINT)
            upcoming = clip[(frame + RUN_FRAMES) * hop_bytes :][: LANES * hop_bytes]
            transform(grid[column:], fft, points, bins, stride, upcoming)
            for n in range(count):
                out, (groups, layout, weights) = targets[n].out[row], targets[n].bands
                rows.write_bands(bins, stride, groups, layout, weights, out, out.shape[1], frame)
        for n in range(count):
            if not targets[n].bands.groups:
                out = targets[n].out[row]
                rows.write_bins(stage, out.shape[0], run, out, out.shape[1], first)


@native
def _finish(out: Floats2D, frames: int, pad: float, levels: Levels) -> None:
    """Turn mel sums into levels, and pad each row."""
    bins, width = out.shape
    if levels.zero > 0:
        for i in range(bins):
            rows.replace_zeros(out[i], frames, levels.zero)
    floor = levels.floor
    if levels.peak_ratio > 0:
        peak = rows.find_peak(out, bins, width, frames)
        floor = max(floor, (peak + levels.offset) * levels.peak_ratio)
    for i in range(bins):
        if levels.log:
            gain, bias = levels.gains[i], levels.biases[i]
            rows.take_log(
                out[i], frames, levels.offset, floor, gain, bias, levels.lowest, levels.highest
            )
        rows.fill(out[i], frames, width, pad)
