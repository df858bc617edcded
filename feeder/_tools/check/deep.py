"""Decodes every served clip and reads its arrays once, and keeps a few numbers about each."""

import hashlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from feeder._core.arrays import Mask
from feeder._core.errors import DataError
from feeder._corpus.index.index import CorpusIndex
from feeder._stream.catalog import Display
from feeder._tools.audio_levels import SILENCE_DB, array_pieces, in_parallel, levels, pieces
from feeder._tools.check.feature_stats import Moments, Signal, audio_fields, moments
from feeder._tools.check.usage import Corpus, Survey, Use

FULL_SCALE = 0.99
QUIET_BELOW_PEAK_DB = 40


class Sound(NamedTuple):
    """What one clip sounds like."""

    digest: int
    peak_db: float
    quiet_share: float
    full_scale_samples: int


_SOUND = np.dtype(list(zip(Sound._fields, ("u8", "f4", "f4", "i8"), strict=True)))


class Hearing:
    """What decoding found in one corpus, by row."""

    def __init__(self, corpus: Corpus, uses: list[Use]) -> None:
        self.corpus = corpus
        self.faults: dict[int, str] = {}
        self.heard = np.zeros(len(corpus.index), dtype=bool)
        self.sounds = np.zeros(len(corpus.index), _SOUND)
        # Streams often have a field in common, and it is computed once for them all.
        self._wanted: dict[Hashable, tuple[Signal, Mask]] = {}
        for use in uses:
            for field in audio_fields(use.stream).values():
                _, rows = self._wanted.setdefault(_identity(field), (field, self.heard.copy()))
                rows[use.rows[corpus.name]] = True
        self._sums = {identity: np.zeros((len(corpus.index), 3)) for identity in self._wanted}

    def listen(self, row: int) -> None:
        """Threads may call this at once, each for rows of its own."""
        fields = [field for field, rows in self._wanted.values() if rows[row]]
        try:
            self.sounds[row], sums = _measure(self.corpus.index, row, fields)
        except DataError as error:
            self.faults[row] = str(error)
            return
        self.heard[row] = True
        for field, field_sums in zip(fields, sums, strict=True):
            self._sums[_identity(field)][row] = field_sums

    def moments(self, field: Signal, use: Use) -> Moments:
        sums: Moments = self._sums[_identity(field)][use.rows[self.corpus.name]].sum(axis=0)
        return sums


def listen_to_all(survey: Survey, display: Display) -> dict[str, Hearing]:
    hearings = {}
    for name, corpus in survey.corpora.items():
        hearing = Hearing(corpus, [use for use in survey.uses.values() if name in use.rows])
        rows = corpus.served_rows()
        with display(f"Decoding {name}") as progress:
            for done, _ in enumerate(in_parallel(hearing.listen, rows, survey.workers), 1):
                if progress:
                    progress(done, len(rows))
        hearings[name] = hearing
    return hearings


def _measure(index: CorpusIndex, row: int, fields: list[Signal]) -> tuple[Sound, Moments]:
    arrays_digest = _read_arrays(index, row)
    sums = np.zeros((len(fields), 3))
    if not index.has_audio:
        return Sound(arrays_digest, peak_db=0, quiet_share=0, full_scale_samples=0), sums
    rate = index.sample_rates.item(row)
    hasher = hashlib.blake2b(str(rate).encode(), digest_size=8)
    frames, full_scale = [], 0
    for piece in pieces(index, row):
        hasher.update(piece.data)
        frames.append(levels(piece, rate))
        full_scale += int(np.count_nonzero(np.abs(piece) >= FULL_SCALE))
        sums += moments(fields, piece, rate)
    if not np.isfinite(sums).all():
        raise DataError("Its features are not finite: the samples are far beyond full scale.")
    loudness = np.concatenate(frames)
    peak = float(loudness.max())
    quiet = float(np.mean(loudness < max(SILENCE_DB, peak - QUIET_BELOW_PEAK_DB)))
    return Sound(int.from_bytes(hasher.digest(), "little"), peak, quiet, full_scale), sums


def _read_arrays(index: CorpusIndex, row: int) -> int:
    """A digest of a clip's stored values. Raises where they are damaged or not finite."""
    # Clips that have no arrays are no copies of each other.
    hasher = hashlib.blake2b(b"" if index.arrays else index.ids[row].encode(), digest_size=8)
    for name, array in index.arrays.items():
        for start, piece in array_pieces(array, row):
            if not (finite := np.isfinite(piece)).all():
                frame = start + np.nonzero(~finite)[-1].min()
                raise DataError(
                    f"Its array `{name}` holds NaN or infinity, first in frame {frame:,} "
                    f"({array.place(row)})."
                )
            hasher.update(piece.tobytes())
    return int.from_bytes(hasher.digest(), "little")


def _identity(field: Signal) -> Hashable:
    return field.settings, field.sample_rate
