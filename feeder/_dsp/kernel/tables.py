"""Settings -> the tables that steer the kernel. They are the same for every vector width."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feeder._core.arrays import Doubles, Floats, Floats3D, Ints
from feeder._dsp import filters
from feeder._dsp.settings import MelSettings, SpectrumSettings

Count = TypeVar("Count", int, Ints)

MAX_LANES = 16
RUN_FRAMES = 128  # frames laid out at a time: few enough to stay in the level 2 cache
STAGE_PITCH = RUN_FRAMES + MAX_LANES  # an odd number of cache lines, as in the grid
BANDS_AT_ONCE = 8  # independent sums hide the latency of addition

# The butterflies that the kernel has for each kind of FFT pass, best first.
FIRST_RADICES = (16, 10, 8, 5, 4, 3, 2, 1)
MIDDLE_RADICES = (10, 8, 5, 4, 3, 2)
LAST_RADICES = (4, 1)

_PER_NEPER = {"ln": 1.0, "log10": 1 / math.log(10), "db": 20 / math.log(10)}


class Framing(NamedTuple):
    """Where frames lie in a clip, and in the grid that samples.py makes of it."""

    hop: int
    overlap: int  # how many further hops a frame reaches into
    pitch: int  # the grid's row length
    silence: int
    edge: int  # samples made up before the clip
    end: int  # and after it
    reflect: bool
    extra: int  # what the ends add to a clip, less what the first frame takes beyond one hop
    multiple: int  # of frames


class Fft(NamedTuple):
    """A real FFT, as a complex FFT of half the size. See fft.py."""

    points: int
    first_radix: int
    last_radix: int
    sources: Ints  # each sample's place in the grid, in the order that the first pass reads them
    window: Floats  # in the same order
    middle_radices: Ints
    middle_twiddles: Floats
    last_twiddles: Floats
    bins: int  # any above these are not needed
    power_offset: float
    power_floor: float
    squared: bool


class Bands(NamedTuple):
    """The nonzero part of a mel bank, in groups of bands that have been made equally wide."""

    groups: int  # none for a linear spectrogram
    layout: (
        Ints  # for each group: its width, where its weights start, each band's row and first bin
    )
    weights: Floats  # for each group: [width, BANDS_AT_ONCE]


class Levels(NamedTuple):
    """From mel sums to results: clip(gain * ln(max(sum + offset, floor)) + bias)."""

    log: bool
    zero: float  # stands in for sums that are exactly zero
    offset: float
    floor: float
    peak_ratio: float  # raises the floor to this share of the clip's peak
    gains: Floats
    biases: Floats
    lowest: float
    highest: float


class Target(NamedTuple):
    """One spectrogram of a batch."""

    out: Floats3D  # [rows, bins, width]
    pad: float
    bands: Bands
    levels: Levels


class Reduction(NamedTuple):
    """What becomes of each frame's magnitudes."""

    squared: bool
    bank: Doubles | None  # [rows, bins]; with none, each bin is a row
    levels: Levels


class Buffers(NamedTuple):
    """One thread's working memory."""

    strip: Floats
    grid: Floats
    points: Floats
    stage: Floats  # [bins, STAGE_PITCH]: a run of a linear spectrogram, on its way to the row


def supports(n_fft: int) -> bool:
    """Whether the size is even and made of 2, 3 and 5."""
    return n_fft % 2 == 0 and 30 ** n_fft.bit_length() % n_fft == 0


def reduction(settings: SpectrumSettings) -> Reduction:
    if isinstance(settings, MelSettings):
        return Reduction(settings.power == 2, filters.mel_bank(settings), _levels(settings))
    return unscaled(squared=False, bank=None)


def unscaled(*, squared: bool, bank: Doubles | None) -> Reduction:
    """A reduction that takes no logarithm."""
    levels = Levels(False, 0.0, 0.0, 0.0, 0.0, _floats([]), _floats([]), 0.0, 0.0)
    return Reduction(squared, bank, levels)


def framing(settings: SpectrumSettings) -> Framing:
    overlap = (settings.n_fft - 1) // settings.hop_length
    # An odd number of cache lines to a row spreads the rows over the whole cache.
    lines = -(-(RUN_FRAMES + overlap) // MAX_LANES) | 1
    return Framing(
        hop=settings.hop_length,
        overlap=overlap,
        pitch=lines * MAX_LANES,
        silence=settings.silence_samples,
        edge=settings.edge_samples,
        end=settings.end_samples,
        reflect=settings.pad_mode == "reflect",
        extra=(2 * settings.silence_samples + settings.edge_samples + settings.end_samples)
        - (settings.n_fft - settings.hop_length)
        - (settings.hop_length if settings.drop_last_frame else 0),
        multiple=settings.frame_multiple,
    )


def count_frames(samples: Count, framing: Framing) -> Count:
    """For NumPy and for the kernel alike. An empty clip has none."""
    frames = (samples + framing.extra) // framing.hop
    frames -= frames % framing.multiple
    return frames * ((frames > 0) & (samples > 0))


def fft(settings: SpectrumSettings, framing: Framing, reductions: Sequence[Reduction]) -> Fft:
    """The reductions must agree on `squared`."""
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

    return Fft(
        points=points,
        first_radix=first,
        last_radix=last,
        sources=_ints(row * framing.pitch + column),
        window=_floats(filters.window(settings)[samples] / 2),  # unpacking doubles the spectrum
        middle_radices=_ints(middle),
        middle_twiddles=_floats(np.concatenate(middle_twiddles).view(np.float64)),
        last_twiddles=_floats(last_twiddles.view(np.float64)),
        bins=max(points + 1 if r.bank is None else _bins_needed(r.bank) for r in reductions),
        power_offset=settings.power_offset,
        power_floor=settings.power_floor,
        squared=reductions[0].squared,
    )


def bands(bank: Doubles | None) -> Bands:
    if bank is None:
        return Bands(0, _ints([]), _floats([]))
    firsts, widths = (bank > 0).argmax(axis=1), (bank > 0).sum(axis=1)
    layout, weights, start = [], [], 0
    for row in range(0, len(bank), BANDS_AT_ONCE):
        rows = np.arange(row, row + BANDS_AT_ONCE).clip(max=len(bank) - 1)  # the last may repeat
        width = widths[rows].max()
        bins = firsts[rows].clip(max=bank.shape[1] - width)
        layout.append([width, start, *np.stack([rows, bins], axis=1).ravel()])
        weights.append(bank[rows, bins + np.arange(width)[:, None]])
        start += width * BANDS_AT_ONCE
    return Bands(len(layout), _ints(layout), _floats(np.concatenate(weights)))


def _levels(settings: MelSettings) -> Levels:
    unit = _PER_NEPER[settings.log]
    mean = np.broadcast_to(settings.mean, settings.n_mels)
    std = np.broadcast_to(settings.std, settings.n_mels)
    lowest, highest = settings.value_range
    return Levels(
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


def buffers(framing: Framing, fft: Fft, is_linear: bool) -> Buffers:
    # The grid is made of whole square tiles, so both it and the strip have a margin.
    return Buffers(
        strip=aligned_zeros((framing.hop + 1) * MAX_LANES),
        grid=aligned_zeros((framing.hop + MAX_LANES) * framing.pitch),
        points=aligned_zeros((fft.points + 1) * 2 * MAX_LANES),
        stage=aligned_zeros(fft.bins * STAGE_PITCH if is_linear else 0),
    )


def _bins_needed(bank: Doubles) -> int:
    return int(np.flatnonzero(bank.any(axis=0)).max(initial=0)) + 1


def _radices(points: int) -> list[int]:
    """The radix of each pass, in order."""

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
    """[len(k), radix - 1]: the factors for all inputs but the first of butterflies `k`."""
    return _root(k[:, None] * np.arange(1, radix), radix * span)


def _floats(values: ArrayLike) -> Floats:
    return np.array(values, np.float32).ravel()


def _ints(values: ArrayLike) -> Ints:
    return np.array(values, np.int64).ravel()


def aligned_zeros(size: int) -> Floats:
    """Floats that start on a cache line, so that no vector straddles two."""
    memory = np.zeros(size + MAX_LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % MAX_LANES
    return memory[start : start + size]
