"""Turns spectrogram settings into the tables that the kernel reads.

One compiled kernel serves every size and convention, because these tables describe them. The tables
are the same for every SIMD width.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feeder._core.arrays import Doubles, Floats, Floats3D, Ints
from feeder._dsp.arrays import MAX_LANES, aligned_zeros
from feeder._dsp.spectrogram import filters
from feeder._dsp.spectrogram.settings import MelSettings, SpectrumSettings

IntOrArray = TypeVar("IntOrArray", int, Ints)

CHUNK_FRAMES = 128  # Processing this many frames at a time stays within the level 2 cache.
STAGING_STRIDE = CHUNK_FRAMES + MAX_LANES  # This is an odd number of cache lines, as in the grid.
BANDS_AT_ONCE = 8  # Independent sums hide the latency of addition.

# The butterflies that the kernel has for each kind of FFT pass, best first.
FIRST_RADICES = (16, 10, 8, 5, 4, 3, 2, 1)
MIDDLE_RADICES = (10, 8, 5, 4, 3, 2)
LAST_RADICES = (4, 1)

# These convert a natural logarithm to each unit.
_LOG_FACTORS = {"ln": 1.0, "log10": 1 / math.log(10), "db": 20 / math.log(10)}


class FrameLayout(NamedTuple):
    """Where the STFT frames lie in a clip, and how the clip's ends are padded.

    Sizes are in samples. framing_kernel.py describes the grid.
    """

    hop: int
    overlap: int  # how many further hops a frame reaches into
    stride: int  # the grid's row length
    silence: int  # how many zeros are added to each end, before the padding
    pad_before: int  # how many samples of padding precede the clip
    pad_after: int  # how many samples of padding follow the clip
    reflect: bool  # whether the padding is a reflection rather than zeros
    extra: int  # the samples added at both ends, minus what the first frame needs beyond one hop
    multiple: int  # The number of frames is rounded down to a multiple of this.


class FftPlan(NamedTuple):
    """The passes, twiddle factors and window of the FFT for a spectrogram.

    The real FFT is computed as a complex FFT of half the size. See fft_kernel.py.
    """

    points: int
    first_radix: int
    last_radix: int
    sources: Ints  # each sample's position in the grid, in the order of the first pass
    window: Floats  # the window's weights, in the same order
    middle_radices: Ints
    middle_twiddles: Floats
    last_twiddles: Floats
    bins: int  # how many of the lowest bins are needed
    power_offset: float
    power_floor: float
    squared: bool  # whether to give powers rather than magnitudes


class MelBands(NamedTuple):
    """The nonzero weights of a mel filter bank, in groups of bands padded to equal width."""

    groups: int  # 0 for a linear spectrogram
    layout: Ints  # for each group: its width, its first weight, and each band's row and first bin
    weights: Floats  # for each group: [width, BANDS_AT_ONCE]


class LogScaling(NamedTuple):
    """The constants that turn mel filter outputs into normalised log-mel values.

    The result is `clip(gain * ln(max(sum + offset, floor)) + bias, lowest, highest)`, with a gain
    and a bias for each band.
    """

    log: bool  # If false, the values are left as they are.
    zero: float  # the value that replaces sums that are exactly zero
    offset: float
    floor: float
    peak_ratio: float  # The floor is raised to this fraction of the clip's peak.
    gains: Floats
    biases: Floats
    lowest: float
    highest: float


class SpectrogramOutput(NamedTuple):
    """The array that the kernel writes a batch's spectrograms to, with its filters and scaling."""

    out: Floats3D  # [rows, bins, width]
    pad: float
    bands: MelBands
    scaling: LogScaling


class Postprocessing(NamedTuple):
    """The steps of a spectrogram that follow the FFT: squaring, mel filters and logarithm."""

    squared: bool
    bank: Doubles | None  # [rows, bins], or None to make each bin a row
    scaling: LogScaling


class StftBuffers(NamedTuple):
    """One thread's scratch memory for the spectrogram kernel."""

    segment: Floats  # padded samples near the ends of a clip
    grid: Floats  # the samples of a chunk of frames, as framing_kernel.py arranges them
    points: Floats  # the complex points of the FFT
    staging: Floats  # [bins, STAGING_STRIDE]: a chunk of a linear spectrogram


def supports_fft_size(n_fft: int) -> bool:
    """Return whether the size is even and has no prime factors other than 2, 3 and 5."""
    return n_fft % 2 == 0 and 30 ** n_fft.bit_length() % n_fft == 0


def make_postprocessing(settings: SpectrumSettings) -> Postprocessing:
    if isinstance(settings, MelSettings):
        return Postprocessing(
            settings.power == 2, filters.mel_bank(settings), _make_log_scaling(settings)
        )
    return without_log(squared=False, bank=None)


def without_log(*, squared: bool, bank: Doubles | None) -> Postprocessing:
    """Return postprocessing that takes no logarithm."""
    scaling = LogScaling(False, 0.0, 0.0, 0.0, 0.0, _floats([]), _floats([]), 0.0, 0.0)
    return Postprocessing(squared, bank, scaling)


def make_frame_layout(settings: SpectrumSettings) -> FrameLayout:
    overlap = (settings.n_fft - 1) // settings.hop_length
    # An odd number of cache lines to a row spreads the rows over the whole cache.
    lines = -(-(CHUNK_FRAMES + overlap) // MAX_LANES) | 1
    return FrameLayout(
        hop=settings.hop_length,
        overlap=overlap,
        stride=lines * MAX_LANES,
        silence=settings.silence_samples,
        pad_before=settings.edge_samples,
        pad_after=settings.end_samples,
        reflect=settings.pad_mode == "reflect",
        extra=(2 * settings.silence_samples + settings.edge_samples + settings.end_samples)
        - (settings.n_fft - settings.hop_length)
        - (settings.hop_length if settings.drop_last_frame else 0),
        multiple=settings.frame_multiple,
    )


def count_frames(samples: IntOrArray, framing: FrameLayout) -> IntOrArray:
    """Return the number of frames, which is 0 for an empty clip. The kernel calls this too."""
    frames = (samples + framing.extra) // framing.hop
    frames -= frames % framing.multiple
    return frames * ((frames > 0) & (samples > 0))


def make_fft_plan(
    settings: SpectrumSettings, framing: FrameLayout, postprocessings: Sequence[Postprocessing]
) -> FftPlan:
    """Plan one FFT that serves all the `postprocessings`, which must agree on `squared`."""
    points = settings.n_fft // 2
    first, *middle, last = radices = _radices(points)
    # Reading the points in digit-reversed order lets every pass work in place.
    order = np.arange(points).reshape(radices).T.ravel()
    samples = np.stack([2 * order, 2 * order + 1], axis=1).ravel()
    column, row = np.divmod(samples, framing.hop)

    middle_twiddles = [np.empty(0, complex)]
    span = first
    for radix in middle:
        middle_twiddles.append(_twiddles(np.arange(span), radix, span).ravel())
        span *= radix
    k = np.arange(span // 2 + 1)
    unpacking = -1j * _root(k[:, None] + span * np.arange(last), settings.n_fft)
    last_twiddles = np.hstack(
        [_twiddles(k, last, span), _twiddles(span - k, last, span), unpacking]
    )

    return FftPlan(
        points=points,
        first_radix=first,
        last_radix=last,
        sources=_ints(row * framing.stride + column),
        window=_floats(filters.window(settings)[samples] / 2),  # Unpacking doubles the spectrum.
        middle_radices=_ints(middle),
        middle_twiddles=_floats(np.concatenate(middle_twiddles).view(np.float64)),
        last_twiddles=_floats(last_twiddles.view(np.float64)),
        bins=max(points + 1 if p.bank is None else _bins_needed(p.bank) for p in postprocessings),
        power_offset=settings.power_offset,
        power_floor=settings.power_floor,
        squared=postprocessings[0].squared,
    )


def make_mel_bands(bank: Doubles | None) -> MelBands:
    if bank is None:
        return MelBands(0, _ints([]), _floats([]))
    firsts, widths = (bank > 0).argmax(axis=1), (bank > 0).sum(axis=1)
    layout, weights, start = [], [], 0
    for row in range(0, len(bank), BANDS_AT_ONCE):
        rows = np.arange(row, row + BANDS_AT_ONCE).clip(max=len(bank) - 1)  # The last may repeat.
        width = widths[rows].max()
        bins = firsts[rows].clip(max=bank.shape[1] - width)
        layout.append([width, start, *np.stack([rows, bins], axis=1).ravel()])
        weights.append(bank[rows, bins + np.arange(width)[:, None]])
        start += width * BANDS_AT_ONCE
    return MelBands(len(layout), _ints(layout), _floats(np.concatenate(weights)))


def _make_log_scaling(settings: MelSettings) -> LogScaling:
    unit = _LOG_FACTORS[settings.log]
    mean = np.broadcast_to(settings.mean, settings.n_mels)
    std = np.broadcast_to(settings.std, settings.n_mels)
    lowest, highest = settings.value_range
    return LogScaling(
        log=True,
        zero=settings.zero_value,
        offset=settings.log_offset,
        floor=settings.log_floor,
        peak_ratio=math.exp(-(settings.dynamic_range or math.inf) / unit),
        gains=_floats(unit / std),
        biases=_floats(-mean / std),
        lowest=lowest,
        highest=highest,
    )


def make_buffers(framing: FrameLayout, fft: FftPlan, is_linear: bool) -> StftBuffers:
    # The grid is made of whole square tiles, so both it and the segment have a margin.
    return StftBuffers(
        segment=aligned_zeros((framing.hop + 1) * MAX_LANES),
        grid=aligned_zeros((framing.hop + MAX_LANES) * framing.stride),
        points=aligned_zeros((fft.points + 1) * 2 * MAX_LANES),
        staging=aligned_zeros(fft.bins * STAGING_STRIDE if is_linear else 0),
    )


def _bins_needed(bank: Doubles) -> int:
    return int(np.flatnonzero(bank.any(axis=0)).max(initial=0)) + 1


def _radices(points: int) -> list[int]:
    """Return the radix of each pass, in order."""

    def best(choices: tuple[int, ...], size: int) -> int:
        return next(radix for radix in choices if size % radix == 0)

    last = best(LAST_RADICES, points)
    radices = [best(FIRST_RADICES, points // last)]
    while (rest := points // last // math.prod(radices)) > 1:
        radices.append(best(MIDDLE_RADICES, rest))
    return [*radices, last]


def _root(power: NDArray[np.integer], size: int) -> NDArray[np.complex128]:
    return np.exp(-2j * np.pi * power / size)


def _twiddles(k: NDArray[np.integer], radix: int, span: int) -> NDArray[np.complex128]:
    """Return [len(k), radix - 1]: the factors for all inputs but the first of butterflies `k`."""
    return _root(k[:, None] * np.arange(1, radix), radix * span)


def _floats(values: ArrayLike) -> Floats:
    return np.array(values, np.float32).ravel()


def _ints(values: ArrayLike) -> Ints:
    return np.array(values, np.int64).ravel()
