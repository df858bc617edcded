"""Joins a stream's corpora into one table of clips."""

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._codecs.audio import decode_audio
from feeder._codecs.batch import AUDIO_LOCATION, AudioLocations
from feeder._core.arrays import Audio, Ints, Mask, UInt64s
from feeder._core.errors import DataError, SettingsError
from feeder._core.stopwatch import Stopwatch
from feeder._corpus.columns import name_hashes
from feeder._corpus.index.index import CorpusIndex
from feeder._features.base import MISSING
from feeder._features.examples import PrecomputedArrayReader, SpecialIds
from feeder._io.failures import read_error
from feeder._io.remote import is_url
from feeder._io.source import ByteSource, Prefetched, open_file
from feeder._io.urls import as_path, join, unusable_url
from feeder._stream.tokenizer import TokenColumn

# The id of a symbol or speaker that its table lacks.
UNKNOWN_ID = -1
# These names and their order go into the keys of the feature store, so they must not change.
BUILT_IN_COLUMNS = ("id", "text", "speaker", "language")


@dataclass(frozen=True)
class StreamCorpus:
    """One corpus of a stream: its name, its index and, if the stream needs them, its tokens."""

    name: str
    index: CorpusIndex
    tokens: TokenColumn | None = None

    @property
    def speaker_names(self) -> Iterator[str]:
        """The corpus's speakers. Clips without a speaker have the corpus's name as theirs."""
        return (name or self.name for name in self.index.speakers.names)


class StreamClipTable:
    """All the clips of a stream's corpora as one table, like a `ConcatDataset`.

    A `clip` is a position in this table, and a `row` is a position in one corpus's index. The table
    includes the clips that the stream leaves out. It implements the `ClipTable` protocol.
    """

    def __init__(
        self,
        corpora: Sequence[StreamCorpus],
        symbols: Sequence[str],
        speakers: Sequence[str],
        special_ids: SpecialIds | None = None,
    ) -> None:
        self.special_ids = special_ids or SpecialIds()
        self.corpora = corpora
        self.is_remote = any(corpus.index.is_remote for corpus in corpora)
        self.symbols: Sequence[str] = symbols
        self.symbol_ids: Mapping[str, int] = _ids_of(symbols)
        self.speaker_names = speakers
        self._starts: list[int] = np.cumsum([0, *(len(c.index) for c in corpora)]).tolist()
        # For each corpus, the stream's id of each symbol in the corpus's own vocabulary.
        self._token_ids = [
            _look_up(c.tokens.vocabulary if c.tokens else [], self.symbol_ids) for c in corpora
        ]
        self.frames = _concatenate(corpus.index.frames for corpus in corpora)
        self.sample_rates = _concatenate(corpus.index.sample_rates for corpus in corpora)
        self.token_counts = _concatenate(
            np.diff(c.tokens.offsets) if c.tokens else np.zeros(len(c.index), int) for c in corpora
        )
        speaker_ids = _ids_of(speakers)  # not kept, as it is large and only `infer` needs it again
        self.speakers = _concatenate(
            _look_up(c.speaker_names, speaker_ids)[c.index.speakers.codes] for c in corpora
        )
        self.has_audio = np.concatenate([np.full(len(c.index), c.index.has_audio) for c in corpora])
        indexes = {corpus.name: corpus.index for corpus in corpora}
        names = dict.fromkeys(name for index in indexes.values() for name in index.arrays)
        self.arrays: Mapping[str, PrecomputedArrayReader] = {
            name: MultiCorpusArrayReader(name, indexes) for name in names
        }

    def __len__(self) -> int:
        return len(self.frames)

    @cached_property
    def speaker_ids(self) -> Mapping[str, int]:
        return _ids_of(self.speaker_names)

    def seconds(self, clips: Ints | slice = slice(None)) -> NDArray[np.float64]:
        return self.frames[clips] / self.sample_rates[clips]

    def locate(self, clip: int) -> tuple[StreamCorpus, int]:
        """Return the clip's corpus, and its row there."""
        number = self._corpus_number(clip)
        return self.corpora[number], clip - self._starts[number]

    def corpus_range(self, clip: int) -> tuple[int, int]:
        """Return where the clip's corpus starts and stops in this table."""
        number = self._corpus_number(clip)
        return self._starts[number], self._starts[number + 1]

    def corpus_numbers(self, clips: Ints) -> Ints:
        """Return the position of each clip's corpus in `corpora`."""
        return np.searchsorted(self._starts, clips, side="right") - 1

    def id(self, clip: int) -> str:
        """Return the clip's id. It is "corpus:id" if an earlier corpus has the same id."""
        corpus, row = self.locate(clip)
        id = corpus.index.ids[row]
        return f"{corpus.name}:{id}" if len(self.corpora) > 1 and self._id_is_taken[clip] else id

    def ids(self, clips: Ints) -> list[str]:
        if len(self.corpora) == 1:
            return self.corpora[0].index.ids.take(clips)
        return list(map(self.id, clips.tolist()))

    def find(self, id: str) -> int | None:
        order, hashes = self._sorted_id_hashes
        prefixes = [f"{corpus.name}:" for corpus in self.corpora]
        for plain_id in (id, *(id.removeprefix(p) for p in prefixes if id.startswith(p))):
            wanted = name_hashes([plain_id])
            start, end = (hashes.searchsorted(wanted, side)[0] for side in ("left", "right"))
            for clip in order[start:end].tolist():
                if self.id(clip) == id:
                    return int(clip)
        return None

    def hashes(self, by: str) -> UInt64s:
        """Return a stable hash for each clip, `by` its "speaker", "language" or id ("clip")."""

        def hashes_of(corpus: StreamCorpus) -> UInt64s:
            index = corpus.index
            match by:
                case "speaker":
                    return name_hashes(corpus.speaker_names)[index.speakers.codes]
                case "language":
                    return name_hashes(index.languages.names)[index.languages.codes]
            return index.id_hashes

        return np.concatenate([hashes_of(corpus) for corpus in self.corpora])

    def cell(self, clip: int, column: str) -> str:
        corpus, row = self.locate(clip)
        index = corpus.index
        match column:
            case "id":
                return index.ids[row]
            case "text":
                return index.texts[row]
            case "speaker":
                return index.speakers.name_of(row) or corpus.name
            case "language":
                return index.languages.name_of(row)
        return index.extras[column][row]

    def cells(self, clips: Ints, column: str) -> list[str]:
        if column == "id" and len(self.corpora) == 1:
            return self.ids(clips)
        return [self.cell(clip, column) for clip in clips.tolist()]

    def tokens(self, clip: int) -> Ints:
        number = self._corpus_number(clip)
        column = self.corpora[number].tokens
        assert column is not None
        return self._token_ids[number].take(column.of(clip - self._starts[number]))

    def joined_tokens(self, clips: Ints) -> Ints:
        if len(self.corpora) > 1:
            return np.concatenate([self.tokens(clip) for clip in clips.tolist()])
        column = self.corpora[0].tokens
        assert column is not None
        return self._token_ids[0].take(column.joined(clips))

    def with_unknown_symbols(self) -> Mask:
        """Mark the clips that have a symbol that the symbol table lacks."""
        return np.concatenate(
            [
                c.tokens.rows_with(ids == UNKNOWN_ID) if c.tokens else np.zeros(len(c.index), bool)
                for c, ids in zip(self.corpora, self._token_ids, strict=True)
            ]
        )

    def unknown_symbols(self, clip: int) -> list[str]:
        corpus, row = self.locate(clip)
        assert corpus.tokens is not None
        symbols = (corpus.tokens.vocabulary[code] for code in corpus.tokens.of(row))
        return [symbol for symbol in dict.fromkeys(symbols) if symbol not in self.symbol_ids]

    def read(self, clip: int, start: int, stop: int | None, stopwatch: Stopwatch) -> Audio:
        corpus, row = self.locate(clip)
        try:
            return corpus.index.read(row, start, stop, stopwatch)
        except DataError:
            # Network file systems fail now and then, and succeed at the next try.
            return corpus.index.read(row, start, stop, stopwatch)

    def read_named(self, clip: int, column: str) -> tuple[Audio, int]:
        """Read the audio file whose path is in `column`. Returns its samples and sample rate."""
        corpus, row = self.locate(clip)
        path = join(as_path(corpus.index.origin(row)[0]).parent, self.cell(clip, column))
        if is_url(path) and (cause := unusable_url(str(path))):
            raise DataError(f"{cause}.")
        try:
            with open_file(path) as file:
                data = file.read()
            return decode_audio(data)
        except OSError as error:
            raise read_error(str(path), error) from None
        except DataError as error:
            raise type(error)(f"Cannot read {path}: {error}") from None

    def locations(self, clips: Ints) -> AudioLocations:
        if len(self.corpora) == 1 and (locator := self.corpora[0].index.locator):
            return locator.locations(clips)
        locations, numbers = np.zeros(len(clips), AUDIO_LOCATION), self.corpus_numbers(clips)
        for number in set(numbers.tolist()):
            if locator := self.corpora[number].index.locator:
                in_corpus = numbers == number
                locations[in_corpus] = locator.locations(clips[in_corpus] - self._starts[number])
        return locations

    def open(self, clip: int) -> ByteSource:
        corpus, row = self.locate(clip)
        return corpus.index.open(row)

    def _corpus_number(self, clip: int) -> int:
        return bisect.bisect_right(self._starts, clip) - 1

    @cached_property
    def _sorted_id_hashes(self) -> tuple[Ints, UInt64s]:
        """The clips in the order of their id hashes, and those hashes."""
        hashes = self.hashes("clip")
        order = np.argsort(hashes, kind="stable")
        return order, hashes[order]

    @cached_property
    def _id_is_taken(self) -> Mask:
        """For each clip, whether an earlier clip has the same id."""
        is_taken = np.ones(len(self), dtype=bool)
        is_taken[np.unique(self.hashes("clip"), return_index=True)[1]] = False
        return is_taken


class MultiCorpusArrayReader:
    """Reads one named precomputed array, such as "mel", from any of a stream's corpora.

    It implements the `PrecomputedArrayReader` protocol. Some of the corpora may lack the array.
    """

    def __init__(self, name: str, indexes: Mapping[str, CorpusIndex]) -> None:
        self._name = name
        self._arrays = [index.arrays.get(name) for index in indexes.values()]
        self._by_corpus = {
            corpus: index.arrays[name] for corpus, index in indexes.items() if name in index.arrays
        }
        self._starts: list[int] = np.cumsum([0, *map(len, indexes.values())]).tolist()
        self.is_attached = all(array.digest for array in self._by_corpus.values())
        self.dtype = np.result_type(*(array.dtype for array in self._by_corpus.values()))
        self.lengths = _concatenate(
            np.full(len(index), MISSING) if array is None else array.lengths
            for index, array in zip(indexes.values(), self._arrays, strict=True)
        )
        self.made_with: Mapping[str, Mapping[str, float]] = {
            corpus: {
                **({"sample_rate": array.sample_rate} if array.sample_rate else {}),
                **({"hop_length": array.hop_length} if array.hop_length else {}),
                **array.made_with,
            }
            for corpus, array in self._by_corpus.items()
        }

    @property
    def inner_shape(self) -> tuple[int, ...]:
        shapes = {corpus: list(array.inner_shape) for corpus, array in self._by_corpus.items()}
        first = next(iter(shapes.values()))
        if any(shape != first for shape in shapes.values()):
            raise SettingsError(
                f"The frames of `{self._name}` differ in shape between corpora: {shapes}. "
                "Serve those corpora in separate streams."
            )
        return tuple(first)

    def read(self, clip: int, start: int, stop: int | None, watch: Stopwatch) -> NDArray[Any]:
        number = bisect.bisect_right(self._starts, clip) - 1
        array = self._arrays[number]
        assert array is not None
        return array.read(clip - self._starts[number], start, stop, watch)

    @cached_property
    def is_inline(self) -> bool:
        return all(array.is_inline for array in self._by_corpus.values())

    def read_inline(self, clips: Ints) -> list[NDArray[Any]]:
        numbers, found = np.searchsorted(self._starts, clips, "right") - 1, {}
        for number in set(numbers.tolist()):
            array = self._arrays[number]
            assert array is not None
            found[number] = array.read_inline(clips[numbers == number] - self._starts[number])
        return [next(found[number]) for number in numbers.tolist()]

    def prefetch(self, clip: int) -> Prefetched | None:
        number = bisect.bisect_right(self._starts, clip) - 1
        array = self._arrays[number]
        return None if array is None else array.prefetch(clip - self._starts[number])


def _ids_of(names: Sequence[str]) -> dict[str, int]:
    return dict(zip(names, range(len(names)), strict=True))


def _look_up(names: Iterable[str], ids: Mapping[str, int]) -> Ints:
    return np.fromiter(map(ids.get, names, repeat(UNKNOWN_ID)), np.int64)


def _concatenate(columns: Iterable[NDArray[np.integer]]) -> Ints:
    """Join the columns as int64. A single one is not copied, so it stays mapped from its file."""
    first, *others = columns
    if others:
        return np.concatenate([first, *others], dtype=np.int64)
    return first.astype(np.int64, copy=False)
