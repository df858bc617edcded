"""A stream's clips for the store, whose keys must tell of the files as they are now."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from feeder._batch.items import Integers, Use, Words
from feeder._corpus import Index
from feeder._stream.clips import Source, StreamClips


class KeyedClips(StreamClips):
    """An older snapshot knows old file times, so its clips take their keys from `latest`."""

    def __init__(
        self,
        sources: Sequence[Source],
        symbols: Sequence[str],
        speakers: Sequence[str],
        latest: Mapping[str, Index],
    ) -> None:
        super().__init__(sources, symbols, speakers)
        self._latest = latest

    def keys(self, uses: Collection[Use]) -> Words:
        keys, first = super().keys(uses), 0
        for source in self.sources:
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
        return not (index.layout(row).size and index.is_replaced(row))

    @cached_property
    def _rows_now(self) -> dict[str, Integers]:
        """Only for the corpora that are older snapshots."""
        return {
            source.name: _same_clips(source.index, self._latest[source.name])
            for source in self.sources
            if source.index is not self._latest[source.name]
        }


def _same_clips(old: Index, new: Index) -> Integers:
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


def _place(index: Index, row: int) -> tuple[object, ...]:
    return index.path(row), index.layout(row).offset, index.place_in_file(row)
