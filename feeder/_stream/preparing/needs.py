"""Which entries some streams need of the store, and those still to make as tasks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._batch.items import Integers, Items, Mask
from feeder._batch.tracks.arrays import ArrayOrElse
from feeder._batch.tracks.base import LACKING, Track
from feeder._batch.tracks.kept import Kept
from feeder._stream.stream import Stream


class Order(NamedTuple):
    """One entry to make."""

    stream: str
    kept: int  # its place in the stream's list
    clip: int


# For each of a few neighbouring clips, its orders. Those of one clip share what they read.
Task = list[list[Order]]


@dataclass
class Need:
    """One stream's clips in one collection, less those that an earlier stream needs too."""

    stream: Stream
    number: int
    clips: Integers
    to_make: Integers

    @property
    def kept(self) -> Kept:
        return self.stream.builder.kept[self.number]


def find_needs(streams: Sequence[Stream], verify: bool) -> list[Need]:
    """A stream's needs come after those that they are made from."""
    needs = []
    taken: dict[str, NDArray[np.void]] = defaultdict(lambda: np.empty(0, "V16"))
    for stream in streams:
        used = _used_clips(stream)
        for number, kept in enumerate(stream.builder.kept):
            clips = np.flatnonzero(used[kept])
            earlier = len(taken[kept.key])
            keys = np.concatenate([taken[kept.key], kept.clip_keys[clips].view("V16")[:, 0]])
            taken[kept.key], firsts = np.unique(keys, return_index=True)
            clips = clips[np.sort(firsts[firsts >= earlier]) - earlier]
            is_done = kept.found.present & ~kept.found.damaged() if verify else kept.found.present
            needs.append(Need(stream, number, clips, clips[~is_done[clips]]))
    return needs


def cut_into_tasks(needs: Sequence[Need], workers: int, most_clips: int) -> Iterator[Task]:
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
                task[place].append(Order(need.stream.config.name, need.number, clip))
        yield [task[place] for place in sorted(task)]


def keys_digest(streams: Sequence[Stream]) -> str:
    """Equal in two processes only if an order means the same entry to both."""
    hasher = hashlib.blake2b()
    for kept in (kept for stream in streams for kept in stream.builder.kept):
        hasher.update(kept.key.encode() + kept.clip_keys.tobytes())
    return hasher.hexdigest()


def _places(need: Need, starts: dict[str, int]) -> Integers:
    """Numbers for the clips to make that are the same in all streams."""
    table = need.stream.table
    shifts, first = [], 0
    for source in table.sources:
        shifts.append(starts.setdefault(source.name, len(starts) << 40) - first)
        first += len(source.index)
    places: Integers = need.to_make + np.array(shifts)[table.corpus_numbers(need.to_make)]
    return places


def _used_clips(stream: Stream) -> dict[Kept, Mask]:
    """The members, less those whose corpus has an array in the feature's place."""
    table, builder = stream.table, stream.builder
    everything = Items(table, np.arange(len(table)))
    used = {kept: np.zeros(len(table), dtype=bool) for kept in builder.kept}

    def visit(track: Track, clips: Mask) -> None:
        if isinstance(track, Kept):
            used[track] |= clips
        if isinstance(track, ArrayOrElse):
            array, computed = track.inputs
            visit(computed, clips & (array.lengths(everything) == LACKING))
        else:
            for source in track.inputs:
                visit(source, clips)

    members = np.zeros(len(table), dtype=bool)
    members[stream.membership.clips] = True
    for track in (*builder.tracks.values(), *builder.losses.values()):
        visit(track, members)
    return used
