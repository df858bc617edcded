"""Gives each clip the key under which the feature store keeps its features."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from feeder._core.arrays import Ints, UInt64s
from feeder._corpus.columns import name_hashes
from feeder._corpus.index.index import CorpusIndex
from feeder._features.examples import Dependency, SpecialIds
from feeder._stream.clips import BUILT_IN_COLUMNS, StreamClipTable, StreamCorpus


class KeyedStreamClipTable(StreamClipTable):
    """A stream's table of clips that can also compute each clip's key in the feature store.

    A key must describe the files as they are now. An older snapshot of a corpus has old file times,
    so its clips take their keys from the `latest` index of that corpus.

    Any change to how keys are computed makes the stores that users have prepared look empty.
    """

    def __init__(
        self,
        corpora: Sequence[StreamCorpus],
        symbols: Sequence[str],
        speakers: Sequence[str],
        latest: Mapping[str, CorpusIndex],
        special_ids: SpecialIds,
    ) -> None:
        super().__init__(corpora, symbols, speakers, special_ids)
        self._latest = latest

    def keys(self, uses: Collection[Dependency]) -> UInt64s:
        """Return 128 bits for each clip, as [clips, 2], that change when any of `uses` does."""
        keys = np.concatenate([corpus.index.source_hashes for corpus in self.corpora])
        first_clip = 0
        for corpus in self.corpora:
            if (rows := self._latest_rows.get(corpus.name)) is not None:
                matched = np.flatnonzero(rows >= 0)
                keys[first_clip + matched] = self._latest[corpus.name].source_hashes[rows[matched]]
            first_clip += len(corpus.index)
        if "arrays" in uses:
            keys ^= np.concatenate([corpus.index.attached_hashes for corpus in self.corpora])
        if "tokens" in uses:
            keys[:, 0] ^= self._token_hashes
        if "columns" in uses:
            keys[:, 1] ^= self._cell_hashes
        return keys

    def is_as_keyed(self, clip: int) -> bool:
        """Return whether the clip's file is still the one that its key describes."""
        corpus, row = self.locate(clip)
        index, rows = corpus.index, self._latest_rows.get(corpus.name)
        if rows is not None and rows[row] >= 0:
            index, row = self._latest[corpus.name], rows.item(row)
        # Only audio files are checked here, because the array reader checks its own files.
        return not (index.audio_info(row).file_size and index.is_replaced(row))

    @cached_property
    def _latest_rows(self) -> dict[str, Ints]:
        """For each corpus that is an older snapshot, the row of each clip in the latest index."""
        return {
            corpus.name: _matching_rows(corpus.index, self._latest[corpus.name])
            for corpus in self.corpora
            if corpus.index is not self._latest[corpus.name]
        }

    @cached_property
    def _token_hashes(self) -> UInt64s:
        """A hash of each clip's token ids and symbols, since a user's function may read either."""

        def tokens_as_json(clip: int) -> str:
            ids = self.tokens(clip).tolist()
            return json.dumps([ids, [self.symbols[id] for id in ids]])

        return name_hashes(map(tokens_as_json, range(len(self))))

    @cached_property
    def _cell_hashes(self) -> UInt64s:
        def cells_as_json(clip: int) -> str:
            corpus, _ = self.locate(clip)
            columns = (*BUILT_IN_COLUMNS, *sorted(corpus.index.extras))
            return json.dumps({column: self.cell(clip, column) for column in columns})

        return name_hashes(map(cells_as_json, range(len(self))))


def _matching_rows(old: CorpusIndex, new: CorpusIndex) -> Ints:
    """For each row of `old`, find the row of `new` with the same part of the same file, or -1."""
    if not len(new) or old.own_arrays != new.own_arrays:
        return np.full(len(old), -1)
    order = np.argsort(new.id_hashes)
    rows = order[new.id_hashes[order].searchsorted(old.id_hashes).clip(max=len(new) - 1)]
    same = new.id_hashes[rows] == old.id_hashes
    same &= (new.frames[rows] == old.frames) & (new.sample_rates[rows] == old.sample_rates)
    for name in old.own_arrays:
        same &= new.arrays[name].lengths[rows] == old.arrays[name].lengths
    is_rewritten = (new.source_hashes[rows] != old.source_hashes).any(axis=1)
    for row in np.flatnonzero(same & is_rewritten).tolist():
        same[row] = _location(old, row) == _location(new, rows.item(row))
    return np.where(same, rows, -1)


def _location(index: CorpusIndex, row: int) -> tuple[object, ...]:
    return index.path(row), index.audio_info(row).offset, index.start_and_channel(row)
