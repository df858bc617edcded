"""Splits transcripts into symbols. The result is cached beside each snapshot of an index."""

import hashlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Arrays
from feeder._core.errors import DataError, SettingsError
from feeder._core.parallel import Progress
from feeder._core.settings import digest
from feeder._core.user_code import function_version, load_reference
from feeder._corpus.columns import StringColumn
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.large_arrays import ArrayJoiner, row_blocks
from feeder._features.examples import SpecialIds
from feeder._io.cache_files import cached_arrays
from feeder._stream.id_tables import are_valid_strings
from feeder._stream.tokenizer_file import TokenizerFile

FORMAT_VERSION = 1
_MAX_CHUNK_CLIPS = 20_000
# The version of a tokenizer without a text function. It is hashed into a folder name in users'
# caches, so it must not change.
_CHARACTERS_VERSION = "characters"


@dataclass(frozen=True)
class TokenColumn:
    """The tokenised transcripts of all the clips in one corpus, as flat arrays.

    Clip `i` has the codes `codes[offsets[i]:offsets[i + 1]]`. A code is a position in `vocabulary`,
    which belongs to this corpus. It is not the id that a stream serves.
    """

    vocabulary: list[str]
    codes: NDArray[np.unsignedinteger]
    offsets: NDArray[np.int64]
    # A hash of the text function's output and of the tokenizer file. It is "" with neither, as the
    # index covers the texts.
    digest: str

    def of(self, row: int) -> NDArray[np.unsignedinteger]:
        return self.codes[self.offsets[row] : self.offsets[row + 1]]

    def joined(self, rows: NDArray[np.int64]) -> NDArray[np.unsignedinteger]:
        """Return the codes of several clips, concatenated."""
        starts = self.offsets[rows]
        counts = self.offsets[rows + 1] - starts
        ends = counts.cumsum()
        positions: NDArray[np.int64] = np.arange(ends[-1]) + (starts + counts - ends).repeat(counts)
        return self.codes[positions]

    def rows_with(self, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Mark the clips that contain one of the `marked` symbols of the vocabulary."""
        found = np.zeros(len(self.offsets) - 1, dtype=bool)
        for block in row_blocks(len(found) if marked.any() else 0):
            start, stop = self.offsets[block.start : block.stop + 1][[0, -1]]
            positions = start + np.flatnonzero(marked[self.codes[start:stop]])
            found[np.searchsorted(self.offsets, positions, side="right") - 1] = True
        return found


class Tokenizer:
    """Splits transcripts into symbols with the user's text function, or else into characters."""

    # Phonemizers are often not thread-safe, even between instances.
    _lock = threading.Lock()
    special_ids = SpecialIds()

    def __init__(self, reference: str | None, folder: Path) -> None:
        self._reference = reference
        self._columns: WeakKeyDictionary[CorpusIndex, TokenColumn] = WeakKeyDictionary()
        self._function: Callable[..., Any] = str
        self._needs_language = False
        self._version = _CHARACTERS_VERSION
        if reference:
            self._function = load_reference(reference, folder, "text_function")
            if not callable(self._function):
                raise SettingsError(f'`text_function = "{reference}"` must name a function.')
            self._version = function_version(reference, self._function)
            self._needs_language = _needs_language(self._function)

    def split(self, text: str, language: str, clip_id: str) -> Sequence[str]:
        return self._apply_function(text, language, clip_id)

    def _apply_function(self, text: str, language: str, clip_id: str) -> Sequence[str]:
        if not self._reference:
            return text
        options = {"language": language} if self._needs_language else {}
        try:
            with self._lock:
                symbols = self._function(text, **options) if text else ""
        except Exception as error:
            raise DataError(
                f"The text function {self._reference} failed on the clip {clip_id!r} ({text!r}): "
                f"{error!r}. Fix the function or the text; an empty result leaves a clip out."
            ) from error
        if isinstance(symbols, str | list | tuple) and are_valid_strings(symbols):
            return symbols
        raise SettingsError(
            f"The text function {self._reference} returned {symbols!r} for the clip {clip_id!r}. "
            "It must return a string or a list of strings; `symbols` turns those into ids."
        )

    def column(self, index: CorpusIndex, progress: Progress | None) -> TokenColumn:
        """Return a corpus's tokens, from the cache if it has them.

        All streams share the result, because opening it reads the whole file for its checksum.
        """
        if index not in self._columns:
            self._columns[index] = self._open(index, progress)
        return self._columns[index]

    def _open(self, index: CorpusIndex, progress: Progress | None) -> TokenColumn:
        arrays = self._cached_tokens(index, digest(self._version), progress)
        vocabulary = list(StringColumn(arrays["symbols"], arrays["symbol_offsets"]))
        output_digest = arrays["digest"].tobytes().hex() if self._reference else ""
        return TokenColumn(vocabulary, arrays["codes"], arrays["offsets"], output_digest)

    def _cached_tokens(self, index: CorpusIndex, version: str, progress: Progress | None) -> Arrays:
        folder = index.folder / f"tokens-{FORMAT_VERSION}-{version}"
        # A phonemizer may give other tokens after an upgrade, and a saved state needs the old ones.
        return cached_arrays(
            folder, lambda: self._tokenise(index, folder, progress), disposable=not self._reference
        )

    def _tokenise(self, index: CorpusIndex, folder: Path, progress: Progress | None) -> Arrays:
        vocabulary = _SymbolCodes()
        codes, offsets = ArrayJoiner(np.uint8, folder), ArrayJoiner(np.int64, folder)
        offsets.pad(1, 0)
        for rows in _chunks(len(index)):
            clips = self._split_rows(index, rows)
            offsets.append(len(codes) + np.cumsum(list(map(len, clips))))
            chunk = _encode(clips, vocabulary)
            codes = codes.astype(np.min_scalar_type(len(vocabulary)))
            codes.append(chunk)
            if progress:
                progress(rows.stop, len(index))
        symbols = StringColumn.of(vocabulary)
        # These names are stored in the cache, and the arrays are hashed in this order.
        arrays = {
            "codes": codes.finish(),
            "offsets": offsets.finish(),
            "symbols": symbols.data,
            "symbol_offsets": symbols.offsets,
        }
        return _with_digest(arrays)

    def _split_rows(self, index: CorpusIndex, rows: range) -> list[Sequence[str]]:
        """Return the texts, or what the text function makes of them."""
        if not self._reference:
            return list(index.texts[rows.start : rows.stop])
        language = index.languages.name_of
        return [self._apply_function(index.texts[r], language(r), index.ids[r]) for r in rows]


class PretrainedTokenizer(Tokenizer):
    """Splits transcripts with a Hugging Face tokenizer, after the text function if there is one.

    The codes of its columns are the tokenizer's own ids.
    """

    def __init__(self, reference: str | None, folder: Path, file: TokenizerFile) -> None:
        super().__init__(reference, folder)
        self.file = file
        self.special_ids = file.special_ids

    def split(self, text: str, language: str, clip_id: str) -> Sequence[str]:
        ids = self._encode_clip(self._apply_function(text, language, clip_id), clip_id)
        return [self.file.symbols[id] for id in ids]

    def _open(self, index: CorpusIndex, progress: Progress | None) -> TokenColumn:
        version = digest(self._version, self.file.digest, self.file.library_version)
        arrays = self._cached_tokens(index, version, progress)
        output_digest = digest(self.file.digest, arrays["digest"].tobytes().hex())
        return TokenColumn(self.file.symbols, arrays["codes"], arrays["offsets"], output_digest)

    def _tokenise(self, index: CorpusIndex, folder: Path, progress: Progress | None) -> Arrays:
        dtype = np.min_scalar_type(len(self.file.symbols) - 1)
        codes, offsets = ArrayJoiner(dtype, folder), ArrayJoiner(np.int64, folder)
        offsets.pad(1, 0)
        for rows in _chunks(len(index)):
            texts = self._split_rows(index, rows)
            try:
                clips = self.file.encode(cast("list[str]", texts))
            except Exception:  # The library does not say which text it failed on.
                clips = list(map(self._encode_clip, texts, index.ids[rows.start : rows.stop]))
            offsets.append(len(codes) + np.cumsum(list(map(len, clips))))
            codes.append(np.fromiter(chain.from_iterable(clips), dtype))
            if progress:
                progress(rows.stop, len(index))
        return _with_digest({"codes": codes.finish(), "offsets": offsets.finish()})

    def _apply_function(self, text: str, language: str, clip_id: str) -> str:
        result = super()._apply_function(text, language, clip_id)
        if result and not isinstance(result, str):
            raise SettingsError(
                f"The text function {self._reference} returned {result!r} for the clip "
                f"{clip_id!r}. With `tokenizer`, it must return one string."
            )
        return "".join(result)

    def _encode_clip(self, text: Sequence[str], clip_id: str) -> list[int]:
        try:
            return self.file.encode(["".join(text)])[0]
        except Exception as error:
            raise DataError(
                f"The tokenizer {self.file.path} failed on the clip {clip_id!r} ({text!r}): "
                f"{error}. Fix the text, or give the tokenizer a token for unknown text."
            ) from None


def _with_digest(arrays: Arrays) -> Arrays:
    hasher = hashlib.blake2b(digest_size=16)
    for array in arrays.values():
        hasher.update(np.ascontiguousarray(array).data)
    return {**arrays, "digest": np.frombuffer(hasher.digest(), np.uint8)}


def _needs_language(function: Callable[..., Any]) -> bool:
    """Return whether the function has a `language` parameter without a default."""
    try:
        parameter = inspect.signature(function).parameters.get("language")
    except (TypeError, ValueError):
        return False
    return parameter is not None and parameter.default is parameter.empty


class _SymbolCodes(dict[str, int]):
    """A dict from symbols to codes, which gives each new symbol the next free code."""

    def __missing__(self, symbol: str) -> int:
        self[symbol] = len(self)
        return self[symbol]


def _chunks(count: int) -> Iterator[range]:
    size = min(_MAX_CHUNK_CLIPS, max(count // 100, 1))
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _encode(clips: list[Sequence[str]], vocabulary: _SymbolCodes) -> NDArray[np.int64]:
    """Return the codes of all the clips, concatenated. New symbols are added to `vocabulary`."""
    texts = [clip for clip in clips if isinstance(clip, str)]
    if len(texts) < len(clips):
        return np.array([vocabulary[symbol] for clip in clips for symbol in clip], dtype=np.int64)
    # All the symbols are single characters, so NumPy can look them up by code point.
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
    present = np.flatnonzero(np.bincount(points))
    lookup = np.zeros(int(points.max(initial=0)) + 1, dtype=np.int64)
    lookup[present] = [vocabulary[chr(point)] for point in present]
    return lookup.take(points)
