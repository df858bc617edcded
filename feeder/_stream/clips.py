"""A stream's corpora as one table of clips, numbered through in the corpora's order."""

import bisect
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Audio, ClipArray, Integers, Use, Words
from feeder._corpus import Index, decode_audio, name_hashes
from feeder._corpus.audio.bulk import EXTENT, OTHER, Extents
from feeder._errors import DataError
from feeder._stopwatch import Stopwatch
from feeder._stream.joined_array import JoinedArray
from feeder._stream.tokens import TokenColumn

UNKNOWN = -1
BUILT_IN_COLUMNS = ("id", "text", "speaker", "language")


@dataclass(frozen=True)
class Source:
    """One corpus of a stream. It has `tokens` where the stream needs them."""

    name: str
    index: Index
    tokens: TokenColumn | None = None

    @property
    def speaker_names(self) -> list[str]:
        return [name or self.name for name in self.index.speakers.names]


class StreamClips:
    def __init__(
        self, sources: Sequence[Source], symbols: Sequence[str], speakers: Sequence[str]
    ) -> None:
        self.sources = sources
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

    def seconds(self, clips: Integers | slice = slice(None)) -> NDArray[np.float64]:
        return self.frames[clips] / self.sample_rates[clips]

    def locate(self, clip: int) -> tuple[Source, int]:
        corpus = self._corpus_of(clip)
        return self.sources[corpus], clip - self._starts[corpus]

    def corpus_range(self, clip: int) -> tuple[int, int]:
        corpus = self._corpus_of(clip)
        return self._starts[corpus], self._starts[corpus + 1]

    def id(self, clip: int) -> str:
        """The corpus's own id; as "corpus:id" where an earlier corpus has taken that."""
        source, row = self.locate(clip)
        id = source.index.ids[row]
        return f"{source.name}:{id}" if len(self.sources) > 1 and self._taken[clip] else id

    def ids(self, clips: Integers) -> list[str]:
        if len(self.sources) == 1:
            return self.sources[0].index.ids.take(clips)
        return list(map(self.id, clips.tolist()))

    def find(self, id: str) -> int | None:
        order, hashes = self._by_hash
        prefixes = [f"{source.name}:" for source in self.sources]
        for own in (id, *(id.removeprefix(p) for p in prefixes if id.startswith(p))):
            wanted = name_hashes([own])
            start, end = (hashes.searchsorted(wanted, side)[0] for side in ("left", "right"))
            for clip in order[start:end].tolist():
                if self.id(clip) == id:
                    return int(clip)
        return None

    def tokens(self, clip: int) -> Integers:
        corpus = self._corpus_of(clip)
        column = self.sources[corpus].tokens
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

    def cells(self, clips: Integers, column: str) -> list[str]:
        if column == "id" and len(self.sources) == 1:
            return self.ids(clips)
        return [self.cell(clip, column) for clip in clips.tolist()]

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        source, row = self.locate(clip)
        try:
            return source.index.read(row, start, stop, stopwatch)
        except DataError:
            # Network file systems fail now and then, and succeed at the next try.
            return source.index.read(row, start, stop, stopwatch)

    def extents(self, clips: Integers) -> Extents:
        extents, corpora = np.zeros(len(clips), EXTENT), self.corpus_numbers(clips)
        extents["coded_bytes"] = OTHER
        for corpus in set(corpora.tolist()):
            if locator := self.sources[corpus].index.locator:
                own = corpora == corpus
                extents[own] = locator.extents(clips[own] - self._starts[corpus])
        return extents

    def joined_tokens(self, clips: Integers) -> Integers:
        if len(self.sources) > 1:
            return np.concatenate([self.tokens(clip) for clip in clips.tolist()])
        column = self.sources[0].tokens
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

    def keys(self, uses: Collection[Use]) -> Words:
        keys = np.concatenate([source.index.source_hashes for source in self.sources])
        for half, use in enumerate(("tokens", "columns")):
            if use in uses:
                keys[:, half] ^= self._token_hashes if use == "tokens" else self._cell_hashes
        return keys

    def with_unknown_symbols(self) -> NDArray[np.bool_]:
        return np.concatenate(
            [
                s.tokens.rows_with(ids == UNKNOWN) if s.tokens else np.zeros(len(s.index), bool)
                for s, ids in zip(self.sources, self._token_ids, strict=True)
            ]
        )

    def unknown_symbols(self, clip: int) -> list[str]:
        source, row = self.locate(clip)
        assert source.tokens is not None
        symbols = (source.tokens.vocabulary[code] for code in source.tokens.of(row))
        return [symbol for symbol in dict.fromkeys(symbols) if symbol not in self.symbol_ids]

    def hashes(self, by: str) -> NDArray[np.uint64]:
        """For each clip, a stable hash of its own id, its speaker or its language."""

        def of(source: Source) -> NDArray[np.uint64]:
            index = source.index
            match by:
                case "speaker":
                    return name_hashes(source.speaker_names)[index.speakers.codes]
                case "language":
                    return name_hashes(index.languages.names)[index.languages.codes]
            return index.id_hashes

        return np.concatenate([of(source) for source in self.sources])

    def corpus_numbers(self, clips: Integers) -> Integers:
        return np.searchsorted(self._starts, clips, side="right") - 1

    def _corpus_of(self, clip: int) -> int:
        return bisect.bisect_right(self._starts, clip) - 1

    @cached_property
    def _by_hash(self) -> tuple[Integers, NDArray[np.uint64]]:
        hashes = self.hashes("clip")
        order = np.argsort(hashes, kind="stable")
        return order, hashes[order]

    @cached_property
    def _token_hashes(self) -> Words:
        """Of ids and symbols both, since a function may read either."""

        def spelt(clip: int) -> str:
            ids = self.tokens(clip).tolist()
            return json.dumps([ids, [self.symbols[id] for id in ids]])

        return name_hashes(map(spelt, range(len(self))))

    @cached_property
    def _cell_hashes(self) -> Words:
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


def _look_up(names: Sequence[str], ids: Mapping[str, int]) -> Integers:
    return np.array([ids.get(name, UNKNOWN) for name in names], dtype=np.int64)


def _joined(columns: Iterable[NDArray[np.integer]]) -> Integers:
    return np.concatenate(list(columns), dtype=np.int64)
