"""The kernel's entry points. Each is compiled once, for the types that it is annotated with."""

from feeder._dsp.arrays import Bytes, Floats, Ints
from feeder._dsp.kernel import rows
from feeder._dsp.kernel.compiler import native
from feeder._dsp.kernel.fft import POINT, transform
from feeder._dsp.kernel.samples import convert, emphasise, fill_grid, sample_bytes
from feeder._dsp.kernel.tables import (
    RUN_FRAMES,
    STAGE_PITCH,
    Bands,
    Buffers,
    Fft,
    Framing,
    Levels,
    Rows,
)
from feeder._dsp.kernel.transposing import turn_tile
from feeder._dsp.kernel.vectors import LANES


def write_spectrogram(
    audio: Bytes,
    is_int16: bool,
    spans: Ints,
    bins: int,
    out: Rows,
    pad: float,
    framing: Framing,
    fft: Fft,
    bands: Bands,
    levels: Levels,
    buffers: Buffers,
) -> None:
    """Four `spans` for each clip: its start and stop in `audio`, its frames, its row of `out`."""
    size, width = sample_bytes(is_int16), out.shape[1]
    strip, grid, points, stage = buffers
    hop_bytes = framing.hop * size
    for i in range(0, len(spans), 4):
        clip, frames = audio[spans[i] * size : spans[i + 1] * size], spans[i + 2]
        row = out[spans[i + 3] * bins : (spans[i + 3] + 1) * bins]
        for first in range(0, frames, RUN_FRAMES):
            run = min(RUN_FRAMES, frames - first)
            fill_grid(clip, is_int16, first, run, framing, strip, grid)
            for column in range(0, run, LANES):
                frame = first + column
                target, stride = (points, POINT) if bands.groups else (stage[column:], STAGE_PITCH)
                upcoming = clip[(frame + RUN_FRAMES) * hop_bytes :][: LANES * hop_bytes]
                transform(grid[column:], fft, points, target, stride, upcoming)
                if bands.groups:
                    rows.write_bands(
                        points, bands.groups, bands.layout, bands.weights, row, width, frame
                    )
            if not bands.groups:
                rows.write_bins(stage, bins, run, row, width, first)
        _finish(row, frames, pad, levels)


def write_waveform(audio: Bytes, is_int16: bool, spans: Ints, out: Rows, pad: float) -> None:
    for i in range(0, len(spans), 4):
        samples, row = spans[i + 2], out[spans[i + 3]]
        convert(audio, is_int16, spans[i], row[:samples])
        rows.fill(row, samples, len(row), pad)


def write_columns(values: Bytes, is_half: bool, frames: int, out: Rows, first: int) -> None:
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


def finish_rows(out: Rows, frames: int, pad: float, levels: Levels) -> None:
    _finish(out, frames, pad, levels)


@native
def _finish(out: Rows, frames: int, pad: float, levels: Levels) -> None:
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
