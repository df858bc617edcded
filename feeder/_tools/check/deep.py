"""Decodes every served clip and reads its arrays once, and keeps a few statistics of each."""

import hashlib
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio_info import SOUNDFILE, STATED
from feeder._codecs.sndfile import verify_flac
from feeder._core.arrays import Mask
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._core.once import once
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.index.index import CorpusIndex
from feeder._features.audio import AudioFeature, ClipAudio, give_audio
from feeder._features.base import Feature
from feeder._features.examples import Example, Examples
from feeder._features.kinds.spectrogram import SpectrogramFeature
from feeder._features.kinds.waveform import WaveformFeature
from feeder._features.stored import StoredFeature
from feeder._io.failures import read_error
from feeder._io.os_errors import raising_if_passing
from feeder._io.source import BadDataError
from feeder._stream.catalog import ProgressDisplay
from feeder._stream.clips import StreamClipTable, StreamCorpus
from feeder._stream.stream import Stream
from feeder._tools.check.scan import CheckedCorpus, CheckedStream, ConfigScan
from feeder._tools.chunks import (
    SILENCE_DB,
    array_chunks,
    audio_chunks,
    frame_levels,
    map_in_threads,
)

FULL_SCALE = 0.99
QUIET_BELOW_PEAK_DB = 40

MeasuredFeature = WaveformFeature | SpectrogramFeature
"""The kinds of feature whose mean and standard deviation are reported."""
Moments = NDArray[np.float64]
"""The last axis holds the number of values, their sum, and the sum of their squares."""


class ClipStats(NamedTuple):
    """The hash and the loudness of one decoded clip, for finding copies, silence and clipping."""

    digest: int
    peak_db: float
    quiet_share: float
    full_scale_samples: int


_CLIP_STATS_DTYPE = np.dtype(list(zip(ClipStats._fields, ("u8", "f4", "f4", "i8"), strict=True)))


class DeepScan:
    """Decodes the clips of one corpus for `feeder check --deep`, and holds their statistics."""

    def __init__(self, corpus: CheckedCorpus, streams: list[CheckedStream]) -> None:
        count = len(corpus.index)
        self.corpus = corpus
        self.errors: dict[int, str] = {}
        self.decoded = np.zeros(count, dtype=bool)
        self.stats = np.zeros(count, _CLIP_STATS_DTYPE)
        # Streams often have a feature in common. It is computed once, for the rows of them all.
        self._features: dict[Hashable, tuple[MeasuredFeature, Mask]] = {}
        self._table = StreamClipTable([StreamCorpus(corpus.name, corpus.index)], [], [])
        for checked in streams:
            for feature in measured_features(checked.stream).values():
                _, rows = self._features.setdefault(_key(feature), (feature, np.zeros(count, bool)))
                rows[checked.rows[corpus.name]] = True
        self._moments = {key: np.zeros((count, 3)) for key in self._features}
        # For each recording that has been cut into clips, a check that runs only once.
        self._file_checks: dict[tuple[str, int], Callable[[], str]] = {}

    def decode(self, row: int) -> None:
        """Several threads may call this at once, each for different rows."""
        features = [feature for feature, rows in self._features.values() if rows[row]]
        try:
            self.stats[row], moments = _measure_clip(self._table, row, features)
        except StorageUnavailableError:
            raise
        except DataError as error:
            self.errors[row] = str(error)
            return
        if problem := self._check_file(row):
            self.errors[row] = problem
            return
        self.decoded[row] = True
        for feature, feature_moments in zip(features, moments, strict=True):
            self._moments[_key(feature)][row] = feature_moments

    def moments(self, feature: MeasuredFeature, stream: CheckedStream) -> Moments:
        """Sums a feature's moments over the clips that the stream serves from this corpus."""
        total: Moments = self._moments[_key(feature)][stream.rows[self.corpus.name]].sum(axis=0)
        return total

    def _check_file(self, row: int) -> str:
        """Returns what is wrong with the clip's whole file, if that is FLAC, or else ""."""
        index = self.corpus.index
        if (info := index.audio_info(row)).codec not in (SOUNDFILE, STATED):
            return ""
        check = partial(_flac_problem, index, row)
        if index.frames[row] == info.frames:
            return check()
        return self._file_checks.setdefault((index.path(row), info.offset), once(check))()


def decode_all(scan: ConfigScan, display: ProgressDisplay) -> dict[str, DeepScan]:
    """Decodes every served clip, and returns the results by the name of the corpus."""
    deep_scans = {}
    for name, corpus in scan.corpora.items():
        deep = DeepScan(corpus, [s for s in scan.served_streams.values() if name in s.rows])
        rows = corpus.served_rows()
        with display(f"Decoding {name}") as progress:
            for done, _ in enumerate(map_in_threads(deep.decode, rows, scan.workers), 1):
                if progress:
                    progress(done, len(rows))
        deep_scans[name] = deep
    return deep_scans


def measured_features(stream: Stream) -> dict[str, MeasuredFeature]:
    """Returns the waveform and spectrogram fields of a clip's own audio, unless they are random."""
    builder, measured = stream.builder, {}
    for name, field in builder.features.items():
        feature = _without_store(field)
        if name in builder.fields and isinstance(feature, WaveformFeature | SpectrogramFeature):
            stages = list(_without_store(feature.samples).walk())
            is_own = isinstance(stages[-1], ClipAudio) and not stages[-1].column
            if is_own and all(isinstance(s, AudioFeature) and not s.is_random for s in stages):
                measured[name] = feature
    return measured


def mean_and_std(moments: Moments) -> tuple[float, float]:
    count, total, squares = moments.tolist()
    mean = total / count
    return mean, max(squares / count - mean**2, 0) ** 0.5


def _measure_clip(
    table: StreamClipTable, row: int, features: list[MeasuredFeature]
) -> tuple[ClipStats, Moments]:
    index = table.corpora[0].index
    arrays_digest = _hash_arrays(index, row)
    moments = np.zeros((len(features), 3))
    if not index.has_audio:
        return ClipStats(arrays_digest, peak_db=0, quiet_share=0, full_scale_samples=0), moments
    rate = index.sample_rates.item(row)
    hasher = hashlib.blake2b(str(rate).encode(), digest_size=8)
    chunk_levels, full_scale = [], 0
    for chunk in audio_chunks(index, row):
        hasher.update(chunk.data)
        chunk_levels.append(frame_levels(chunk, rate))
        full_scale += int(np.count_nonzero(np.abs(chunk) >= FULL_SCALE))
        (example,) = Examples(table, np.array([row])).iterate(Stopwatch())
        give_audio(example, chunk)
        moments += _feature_moments(features, example)
    if not np.isfinite(moments).all():
        raise DataError("Its features are not finite: the samples are far beyond full scale.")
    levels = np.concatenate(chunk_levels)
    peak = float(levels.max())
    quiet = float(np.mean(levels < max(SILENCE_DB, peak - QUIET_BELOW_PEAK_DB)))
    return ClipStats(int.from_bytes(hasher.digest(), "little"), peak, quiet, full_scale), moments


def _flac_problem(index: CorpusIndex, row: int) -> str:
    info = index.audio_info(row)
    try:
        with raising_if_passing(index.path(row)), closing(index.open(row)) as source:
            verify_flac(source.slice(info.offset, info.length))
    except (BadDataError, OSError) as error:
        return str(read_error(index.path(row), error))
    return ""


def _feature_moments(features: list[MeasuredFeature], example: Example) -> Moments:
    """Returns [features, 3], of the values that the daemon would serve, without padding."""
    moments = np.zeros((len(features), 3))
    for number, feature in enumerate(features):
        values = feature.from_audio(_without_store(feature.samples).get(example))
        squares = np.square(values, dtype=np.float64)
        moments[number] = values.size, values.sum(dtype=np.float64), squares.sum()
    return moments


def _hash_arrays(index: CorpusIndex, row: int) -> int:
    """Hashes a clip's stored arrays. Raises DataError if one is damaged or not finite."""
    # Without arrays the id is hashed, so that such clips are not taken for copies of each other.
    hasher = hashlib.blake2b(b"" if index.arrays else index.ids[row].encode(), digest_size=8)
    for name, array in index.arrays.items():
        for start, chunk in array_chunks(array, row):
            if not (finite := np.isfinite(chunk)).all():
                frame = start + np.nonzero(~finite)[-1].min()
                raise DataError(
                    f"Its array `{name}` holds NaN or infinity, first in frame {frame:,} "
                    f"({array.describe_location(row)})."
                )
            hasher.update(chunk.tobytes())
    return int.from_bytes(hasher.digest(), "little")


def _without_store(feature: Feature) -> Feature:
    return feature.feature if isinstance(feature, StoredFeature) else feature


def _key(feature: MeasuredFeature) -> Hashable:
    """Features with equal keys compute equal values."""
    return feature.settings, *(stage.settings for stage in _without_store(feature.samples).walk())
