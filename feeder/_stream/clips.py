"""A stream's corpora as one table of clips, numbered through in the corpora's order."""

import bisect
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio import decode_audio
from feeder._core.arrays import Audio, Ints, UInt64s
from feeder._core.errors import DataError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import name_hashes
from feeder._corpus.index.index import CorpusIndex
from feeder._features.base import MISSING
from feeder._features.examples import ClipArray, Dependency
from feeder._io.bulk import EXTENT, OTHER, Extents
from feeder._stream.tokenizer import TokenColumn

UNKNOWN = -1
BUILT_IN_COLUMNS = ("id", "text", "speaker", "language")


@dataclass(frozen=True)
class StreamCorpus:
    """One corpus of a stream. It has `tokens` where the stream needs them."""

    name: str
    index: CorpusIndex
    tokens: TokenColumn | None = None

    @property
    def speaker_names(self) -> list[str]:
        return [name or self.name for name in self.index.speakers.names]


class StreamClipTable:
    def __init__(
        self, sources: Sequence[StreamCorpus], symbols: Sequence[str], speakers: Sequence[str]
    ) -> None:
        self.corpora = sources
        self.symbols: Sequence[str] = symbols
        self.symbol_ids: Mapping[str, int] = {symbol: id for id, symbol in enumerate(symbols)}
        self.speaker_ids = {speaker: id for id, speaker in enumerate(speakers)}
        self._starts: list[int] = np.cumsum([0, *(len(s.index) for s in sources)]).tolist()
        self._token_ids = [
            _look_up(s.tokens.vocabulary if s.tokens else [], self.symbol_ids) for s in sources
        ]
        self.frames = _joined(source.index.frames for source in sources)
        self.sample_rates = _joined(source.index.sample_rates for source in sources)
        self.token_counts = _joined(
            np.diff(s.tokens.offsets) if s.tokens else np.zeros(len(s.index), int) for s in sources
        )
        self.speakers = _joined(
            _look_up(s.speaker_names, self.speaker_ids)[s.index.speakers.codes] for s in sources
        )
        self.has_audio = np.concatenate([np.full(len(s.index), s.index.has_audio) for s in sources])
        indexes = {source.name: source.index for source in sources}
        names = dict.fromkeys(name for index in indexes.values() for name in index.arrays)
        self.arrays: Mapping[str, ClipArray] = {name: JoinedArray(name, indexes) for name in names}

    def __len__(self) -> int:
        return len(self.frames)

    def seconds(self, clips: Ints | slice = slice(None)) -> NDArray[np.float64]:
        return self.frames[clips] / self.sample_rates[clips]

    def locate(self, clip: int) -> tuple[StreamCorpus, int]:
        corpus = self._corpus_of(clip)
        return self.corpora[corpus], clip - self._starts[corpus]

    def corpus_range(self, clip: int) -> tuple[int, int]:
        corpus = self._corpus_of(clip)
        return self._starts[corpus], self._starts[corpus + 1]

    def id(self, clip: int) -> str:
        """The corpus's own id; as "corpus:id" where an earlier corpus has taken that."""
        source, row = self.locate(clip)
        id = source.index.ids[row]
        return f"{source.name}:{id}" if len(self.corpora) > 1 and self._taken[clip] else id

    def ids(self, clips: Ints) -> list[str]:
        if len(self.corpora) == 1:
            return self.corpora[0].index.ids.take(clips)
        return list(map(self.id, clips.tolist()))

    def find(self, id: str) -> int | None:
        order, hashes = self._by_hash
        prefixes = [f"{source.name}:" for source in self.corpora]
        for own in (id, *(id.removeprefix(p) for p in prefixes if id.startswith(p))):
            wanted = name_hashes([own])
            start, end = (hashes.searchsorted(wanted, side)[0] for side in ("left", "right"))
            for clip in order[start:end].tolist():
                if self.id(clip) == id:
                    return int(clip)
        return None

    def tokens(self, clip: int) -> Ints:
        corpus = self._corpus_of(clip)
        column = self.corpora[corpus].tokens
        assert column is not None
        return self._token_ids[corpus].take(column.of(clip - self._starts[corpus]))

    def cell(self, clip: int, column: str) -> str:
        source, row = self.locate(clip)
        index = source.index
        match column:
            case "id":
                return index.ids[row]
            case "text":
                return index.texts[row]
            case "speaker":
                return index.speakers.name_of(row) or source.name
            case "language":
                return index.languages.name_of(row)
        return index.extras[column][row]

    def cells(self, clips: Ints, column: str) -> list[str]:
        if column == "id" and len(self.corpora) == 1:
            return self.ids(clips)
        return [self.cell(clip, column) for clip in clips.tolist()]

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        source, row = self.locate(clip)
        try:
            return source.index.read(row, start, stop, stopwatch)
        except DataError:
            # Network file systems fail now and then, and succeed at the next try.
            return source.index.read(row, start, stop, stopwatch)

    def extents(self, clips: Ints) -> Extents:
        extents, corpora = np.zeros(len(clips), EXTENT), self.corpus_numbers(clips)
        extents["coded_bytes"] = OTHER
        for corpus in set(corpora.tolist()):
            if locator := self.corpora[corpus].index.locator:
                own = corpora == corpus
                extents[own] = locator.extents(clips[own] - self._starts[corpus])
        return extents

    def joined_tokens(self, clips: Ints) -> Ints:
        if len(self.corpora) > 1:
            return np.concatenate([self.tokens(clip) for clip in clips.tolist()])
        column = self.corpora[0].tokens
        assert column is not None
        return self._token_ids[0].take(column.joined(clips))

    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        source, row = self.locate(clip)
        path = Path(source.index.origin(row)[0]).parent / self.cell(clip, column)
        try:
            return decode_audio(path.read_bytes())
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        except DataError as error:
            raise DataError(f"Cannot read {path}: {error}") from None

    def keys(self, uses: Collection[Dependency]) -> UInt64s:
        keys = np.concatenate([source.index.source_hashes for source in self.corpora])
        for half, use in enumerate(("tokens", "columns")):
            if use in uses:
                keys[:, half] ^= self._token_hashes if use == "tokens" else self._cell_hashes
        return keys

    def with_unknown_symbols(self) -> NDArray[np.bool_]:
        return np.concatenate(
            [
                s.tokens.rows_with(ids == UNKNOWN) if s.tokens else np.zeros(len(s.index), bool)
                for s, ids in zip(self.corpora, self._token_ids, strict=True)
            ]
        )

    def unknown_symbols(self, clip: int) -> list[str]:
        source, row = self.locate(clip)
        assert source.tokens is not None
        symbols = (source.tokens.vocabulary[code] for code in source.tokens.of(row))
        return [symbol for symbol in dict.fromkeys(symbols) if symbol not in self.symbol_ids]

    def hashes(self, by: str) -> NDArray[np.uint64]:
        """For each clip, a stable hash of its own id, its speaker or its language."""

        def of(source: StreamCorpus) -> NDArray[np.uint64]:
            index = source.index
            match by:
                case "speaker":
                    return name_hashes(source.speaker_names)[index.speakers.codes]
                case "language":
                    return name_hashes(index.languages.names)[index.languages.codes]
            return index.id_hashes

        return np.concatenate([of(source) for source in self.corpora])

    def corpus_numbers(self, clips: Ints) -> Ints:
        return np.searchsorted(self._starts, clips, side="right") - 1

    def _corpus_of(self, clip: int) -> int:
        return bisect.bisect_right(self._starts, clip) - 1

    @cached_property
    def _by_hash(self) -> tuple[Ints, NDArray[np.uint64]]:
        hashes = self.hashes("clip")
        order = np.argsort(hashes, kind="stable")
        return order, hashes[order]

    @cached_property
    def _token_hashes(self) -> UInt64s:
        """Of ids and symbols both, since a function may read either."""

        def spelt(clip: int) -> str:
            ids = self.tokens(clip).tolist()
            return json.dumps([ids, [self.symbols[id] for id in ids]])

        return name_hashes(map(spelt, range(len(self))))

    @cached_property
    def _cell_hashes(self) -> UInt64s:
        def cells(clip: int) -> str:
            source, _ = self.locate(clip)
            columns = (*BUILT_IN_COLUMNS, *sorted(source.index.extras))
            return json.dumps({column: self.cell(clip, column) for column in columns})

        return name_hashes(map(cells, range(len(self))))

    @cached_property
    def _taken(self) -> NDArray[np.bool_]:
        taken = np.ones(len(self), dtype=bool)
        taken[np.unique(self.hashes("clip"), return_index=True)[1]] = False
        return taken


def _look_up(names: Sequence[str], ids: Mapping[str, int]) -> Ints:
    return np.array([ids.get(name, UNKNOWN) for name in names], dtype=np.int64)


def _joined(columns: Iterable[NDArray[np.integer]]) -> Ints:
    return np.concatenate(list(columns), dtype=np.int64)


# MERGED: The arrays of one name in all of a stream's corpora.


class JoinedArray:
    def __init__(self, name: str, indexes: Mapping[str, CorpusIndex]) -> None:
        self._name = name
        self._arrays = [index.arrays.get(name) for index in indexes.values()]
        self._held = {corpus: i.arrays[name] for corpus, i in indexes.items() if name in i.arrays}
        self._starts: list[int] = np.cumsum([0, *map(len, indexes.values())]).tolist()
        self.dtype = np.result_type(*(array.dtype for array in self._held.values()))
        self.lengths = np.concatenate(
            [
                np.full(len(index), MISSING) if array is None else array.lengths
                for index, array in zip(indexes.values(), self._arrays, strict=True)
            ],
            dtype=np.int64,
        )
        self.made_with: Mapping[str, Mapping[str, float]] = {
            corpus: {
                **({"sample_rate": array.sample_rate} if array.sample_rate else {}),
                **({"hop_length": array.hop_length} if array.hop_length else {}),
                **array.made_with,
            }
            for corpus, array in self._held.items()
        }

    @property
    def inner_shape(self) -> tuple[int, ...]:
        shapes = {corpus: list(array.inner_shape) for corpus, array in self._held.items()}
        first = next(iter(shapes.values()))
        if any(shape != first for shape in shapes.values()):
            raise SettingsError(
                f"The frames of `{self._name}` differ in shape between corpora: {shapes}. "
                "Serve those corpora in separate streams."
            )
        return tuple(first)

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]:
        corpus = bisect.bisect_right(self._starts, clip) - 1
        array = self._arrays[corpus]
        assert array is not None
        return array.read(clip - self._starts[corpus], start, stop, watch)


# MERGED: A stream's clips for the store, whose keys must tell of the files as they are now.


class KeyedClips(StreamClipTable):
    """An older snapshot knows old file times, so its clips take their keys from `latest`."""

    def __init__(
        self,
        sources: Sequence[StreamCorpus],
        symbols: Sequence[str],
        speakers: Sequence[str],
        latest: Mapping[str, CorpusIndex],
    ) -> None:
        super().__init__(sources, symbols, speakers)
        self._latest = latest

    def keys(self, uses: Collection[Dependency]) -> UInt64s:
        keys, first = super().keys(uses), 0
        for source in self.corpora:
            if (rows := self._rows_now.get(source.name)) is not None:
                own = np.flatnonzero(rows >= 0)
                now = self._latest[source.name].source_hashes[rows[own]]
                keys[first + own] ^= source.index.source_hashes[own] ^ now
            first += len(source.index)
        return keys

    def is_as_keyed(self, clip: int) -> bool:
        source, row = self.locate(clip)
        index, rows = source.index, self._rows_now.get(source.name)
        if rows is not None and rows[row] >= 0:
            index, row = self._latest[source.name], rows.item(row)
        # The reader of arrays looks for itself.
        return not (index.audio_info(row).size and index.is_replaced(row))

    @cached_property
    def _rows_now(self) -> dict[str, Ints]:
        """Only for the corpora that are older snapshots."""
        return {
            source.name: _same_clips(source.index, self._latest[source.name])
            for source in self.corpora
            if source.index is not self._latest[source.name]
        }


def _same_clips(old: CorpusIndex, new: CorpusIndex) -> Ints:
    """For each row of `old`, the row of `new` that is the same part of the same file, or -1."""
    if not len(new) or old.arrays.keys() != new.arrays.keys():
        return np.full(len(old), -1)
    order = np.argsort(new.id_hashes)
    rows = order[new.id_hashes[order].searchsorted(old.id_hashes).clip(max=len(new) - 1)]
    same = new.id_hashes[rows] == old.id_hashes
    same &= (new.frames[rows] == old.frames) & (new.sample_rates[rows] == old.sample_rates)
    for name, array in old.arrays.items():
        same &= new.arrays[name].lengths[rows] == array.lengths
    is_rewritten = (new.source_hashes[rows] != old.source_hashes).any(axis=1)
    for row in np.flatnonzero(same & is_rewritten).tolist():
        same[row] = _place(old, row) == _place(new, rows.item(row))
    return np.where(same, rows, -1)


def _place(index: CorpusIndex, row: int) -> tuple[object, ...]:
    return index.path(row), index.audio_info(row).offset, index.place_in_file(row)
