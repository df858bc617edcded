"""Which entries some streams need of the store, and those still to make as tasks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._features.base import MISSING, Feature
from feeder._features.examples import Examples
from feeder._features.kinds.array import ArrayWithFallback
from feeder._features.stored import StoredFeature
from feeder._stream.stream import Stream


class EntryToMake(NamedTuple):
    """One entry to make."""

    stream: str
    stored: int  # its place in the stream's list
    clip: int


# For each of a few neighbouring clips, its orders. Those of one clip share what they read.
Task = list[list[EntryToMake]]


@dataclass
class RequiredEntries:
    """One stream's clips in one collection, less those that an earlier stream needs too."""

    stream: Stream
    number: int
    clips: Ints
    to_make: Ints

    @property
    def stored(self) -> StoredFeature:
        return self.stream.builder.stored[self.number]


def find_needs(streams: Sequence[Stream], verify: bool) -> list[RequiredEntries]:
    """A stream's needs come after those that they are made from."""
    needs = []
    taken: dict[str, NDArray[np.void]] = defaultdict(lambda: np.empty(0, "V16"))
    for stream in streams:
        used = _used_clips(stream)
        for number, stored in enumerate(stream.builder.stored):
            clips = np.flatnonzero(used[stored])
            earlier = len(taken[stored.key])
            keys = np.concatenate([taken[stored.key], stored.clip_keys[clips].view("V16")[:, 0]])
            taken[stored.key], firsts = np.unique(keys, return_index=True)
            clips = clips[np.sort(firsts[firsts >= earlier]) - earlier]
            is_done = (
                stored.lookup.present & ~stored.lookup.damaged()
                if verify
                else stored.lookup.present
            )
            needs.append(RequiredEntries(stream, number, clips, clips[~is_done[clips]]))
    return needs


def cut_into_tasks(
    needs: Sequence[RequiredEntries], workers: int, most_clips: int
) -> Iterator[Task]:
    """In a new random order each time, so that runs side by side seldom take the same task.

    It also makes the first tasks a fair sample, of sizes and of failures.
    """
    starts: dict[str, int] = {}
    places = [_places(need, starts) for need in needs]
    every = np.unique(np.concatenate(places))
    size = min(most_clips, len(every) // (8 * workers) + 1)
    sorters = [np.argsort(own, kind="stable") for own in places]
    places = [own[sorter] for own, sorter in zip(places, sorters, strict=True)]
    for first in np.random.default_rng().permutation(np.arange(0, len(every), size)).tolist():
        low, high = every[first : first + size][[0, -1]]
        task = defaultdict(list)
        for need, own, sorter in zip(needs, places, sorters, strict=True):
            inside = slice(*own.searchsorted([low, high + 1]))
            clips = need.to_make[sorter[inside]].tolist()
            for place, clip in zip(own[inside].tolist(), clips, strict=True):
                task[place].append(EntryToMake(need.stream.config.name, need.number, clip))
        yield [task[place] for place in sorted(task)]


def keys_digest(streams: Sequence[Stream]) -> str:
    """Equal in two processes only if an order means the same entry to both."""
    hasher = hashlib.blake2b()
    for stored in (stored for stream in streams for stored in stream.builder.stored):
        hasher.update(stored.key.encode() + stored.clip_keys.tobytes())
    return hasher.hexdigest()


def _places(need: RequiredEntries, starts: dict[str, int]) -> Ints:
    """Numbers for the clips to make that are the same in all streams."""
    table = need.stream.table
    shifts, first = [], 0
    for source in table.corpora:
        shifts.append(starts.setdefault(source.name, len(starts) << 40) - first)
        first += len(source.index)
    places: Ints = need.to_make + np.array(shifts)[table.corpus_numbers(need.to_make)]
    return places


def _used_clips(stream: Stream) -> dict[StoredFeature, Mask]:
    """The members, less those whose corpus has an array in the feature's place."""
    table, builder = stream.table, stream.builder
    everything = Examples(table, np.arange(len(table)))
    used = {stored: np.zeros(len(table), dtype=bool) for stored in builder.stored}

    def visit(feature: Feature, clips: Mask) -> None:
        if isinstance(feature, StoredFeature):
            used[feature] |= clips
        if isinstance(feature, ArrayWithFallback):
            array, computed = feature.inputs
            visit(computed, clips & (array.lengths(everything) == MISSING))
        else:
            for source in feature.inputs:
                visit(source, clips)

    members = np.zeros(len(table), dtype=bool)
    members[stream.filter_result.clips] = True
    for feature in (*builder.features.values(), *builder.losses.values()):
        visit(feature, members)
    return used
