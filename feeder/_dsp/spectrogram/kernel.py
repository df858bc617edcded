"""The spectrogram kernel, which goes from samples to finished batch rows in one native call.

It computes several frames at once, one in each SIMD lane, so the FFT is the textbook one and needs
no shuffles. This file has the entry points. The three steps are in these files:

    framing_kernel.py  pads the samples, and puts consecutive frames side by side
    fft_kernel.py      computes the magnitudes
    mel_kernel.py      applies the mel filters and the logarithm
"""

from feeder._core.arrays import Bytes, Floats2D, Ints2D
from feeder._dsp.dft_kernel import POINT_FLOATS
from feeder._dsp.spectrogram.fft_kernel import transform
from feeder._dsp.spectrogram.framing_kernel import fill_grid
from feeder._dsp.spectrogram.mel_kernel import (
    find_peak,
    replace_zeros,
    take_log,
    write_bands,
    write_bins,
)
from feeder._dsp.spectrogram.tables import (
    CHUNK_FRAMES,
    STAGING_STRIDE,
    FftPlan,
    FrameLayout,
    LogScaling,
    SpectrogramOutput,
    StftBuffers,
    count_frames,
)
from feeder._dsp.waveform_kernel import fill, sample_bytes, span_fits
from feeder._jit.compiler import native
from feeder._jit.vectors import LANES

_count_frames = native(count_frames)


def write_spectrograms(
    audio: Bytes,
    is_int16: bool,
    spans: Ints2D,
    framing: FrameLayout,
    fft: FftPlan,
    buffers: StftBuffers,
    first: SpectrogramOutput,
    last: SpectrogramOutput,
    count: int,
) -> bool:
    """Write each clip's spectrogram to `first`. Return False if a span does not fit.

    If `count` is 2, the same FFT also gives a second spectrogram, in `last`.
    """
    size, outputs = sample_bytes(is_int16), (first, last)
    for i in range(len(spans)):
        clip, row = audio[spans[i, 0] * size : spans[i, 1] * size], spans[i, 2]
        frames = _count_frames(len(clip) // size, framing)
        for output in outputs:
            if not span_fits(spans[i], len(audio) // size, frames, output.out.shape):
                return False
        _write_clip(clip, is_int16, frames, framing, fft, buffers, outputs, count, row)
        for n in range(count):
            _finish(outputs[n].out[row], frames, outputs[n].pad, outputs[n].scaling)
    return True


def finish_rows(out: Floats2D, frames: int, pad: float, scaling: LogScaling) -> None:
    _finish(out, frames, pad, scaling)


@native
def _write_clip(
    clip: Bytes,
    is_int16: bool,
    frames: int,
    framing: FrameLayout,
    fft: FftPlan,
    buffers: StftBuffers,
    outputs: tuple[SpectrogramOutput, SpectrogramOutput],
    count: int,
    row: int,
) -> None:
    segment, grid, points, staging = buffers
    hop_bytes = framing.hop * sample_bytes(is_int16)
    for first in range(0, frames, CHUNK_FRAMES):
        chunk = min(CHUNK_FRAMES, frames - first)
        fill_grid(clip, is_int16, first, chunk, framing, segment, grid)
        for column in range(0, chunk, LANES):
            frame = first + column
            bins, stride = (
                (staging[column:], STAGING_STRIDE) if len(staging) else (points, POINT_FLOATS)
            )
            upcoming = clip[(frame + CHUNK_FRAMES) * hop_bytes :][: LANES * hop_bytes]
            transform(grid[column:], fft, points, bins, stride, upcoming)
            for n in range(count):
                out, (groups, layout, weights) = outputs[n].out[row], outputs[n].bands
                write_bands(bins, stride, groups, layout, weights, out, out.shape[1], frame)
        for n in range(count):
            if not outputs[n].bands.groups:
                out = outputs[n].out[row]
                write_bins(staging, out.shape[0], chunk, out, out.shape[1], first)


@native
def _finish(out: Floats2D, frames: int, pad: float, scaling: LogScaling) -> None:
    """Take the logarithm of the mel sums in `out` [bins, width] in place, and pad each row."""
    bins, width = out.shape
    if scaling.zero > 0:
        for i in range(bins):
            replace_zeros(out[i], frames, scaling.zero)
    floor = scaling.floor
    if scaling.peak_ratio > 0:
        peak = find_peak(out, bins, width, frames)
        floor = max(floor, (peak + scaling.offset) * scaling.peak_ratio)
    for i in range(bins):
        if scaling.log:
            gain, bias = scaling.gains[i], scaling.biases[i]
            take_log(
                out[i], frames, scaling.offset, floor, gain, bias, scaling.lowest, scaling.highest
            )
        fill(out[i], frames, width, pad)
