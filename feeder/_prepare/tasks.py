"""Finds the store entries that streams need, and divides the missing ones into tasks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Ints, Mask
from feeder._features.base import MISSING, Feature
from feeder._features.batched_call import BatchedCall
from feeder._features.examples import Examples
from feeder._features.kinds.array import ArrayWithFallback
from feeder._features.kinds.function import FunctionFeature
from feeder._features.stored import StoredFeature
from feeder._stream.stream import Stream


@dataclass
class RequiredEntries:
    """The clips that need one stored feature in a stream, and those still to be computed.

    Entries that an earlier stream needs too are left out, so that each is made only once.
    """

    stream: Stream
    feature_index: int  # in `stream.builder.stored`
    clips: Ints
    to_make: Ints

    @property
    def feature(self) -> StoredFeature:
        return self.stream.builder.stored[self.feature_index]


class EntryToMake(NamedTuple):
    """Tells a worker to compute one feature of one clip for the feature store."""

    stream: str
    feature_index: int  # in `stream.builder.stored`
    clip: int


# A task covers a few neighbouring clips, or one batch of a batched function, and has a list of
# entries for each clip. The entries of one clip share what they read and compute.
Task = list[list[EntryToMake]]


def find_required_entries(streams: Sequence[Stream], verify: bool) -> list[RequiredEntries]:
    """List each stream's stored features, every one after those that it is computed from."""
    required = []
    # For each collection, the keys of the entries that are listed already.
    listed: dict[str, NDArray[np.void]] = defaultdict(lambda: np.empty(0, "V16"))
    for stream in streams:
        used = _used_clips(stream)
        for index, feature in enumerate(stream.builder.stored):
            clips = np.flatnonzero(used[feature])
            old_keys, new_keys = listed[feature.key], feature.clip_keys[clips].view("V16")[:, 0]
            keys = np.concatenate([old_keys, new_keys])
            listed[feature.key], firsts = np.unique(keys, return_index=True)
            clips = clips[np.sort(firsts[firsts >= len(old_keys)]) - len(old_keys)]
            lookup = feature.lookup
            is_done = lookup.present & ~lookup.damaged() if verify else lookup.present
            required.append(RequiredEntries(stream, index, clips, clips[~is_done[clips]]))
    return required


def cut_into_tasks(
    required: Sequence[RequiredEntries], workers: int, max_clips: int
) -> Iterator[Task]:
    """Yield the tasks in a new random order each time.

    That way concurrent runs seldom take the same task, and the first tasks are a fair sample of
    sizes and failures. Only the batch of the longest clips always comes first, so that a lack of
    memory shows at once.
    """
    corpus_starts: dict[str, int] = {}
    numbers = [_global_clip_numbers(entries, corpus_starts) for entries in required]
    groups, rest = _batches(required, numbers)
    first = 1 if groups else 0
    task_size = min(max_clips, len(rest) // (8 * workers) + 1)
    orders = [np.argsort(own, kind="stable") for own in numbers]
    numbers = [own[order] for own, order in zip(numbers, orders, strict=True)]
    positions = np.arange(len(groups) - (-len(rest) // task_size))
    np.random.default_rng().shuffle(positions[first:])
    for position in positions.tolist():
        start = (position - len(groups)) * task_size
        group = groups[position] if start < 0 else rest[start : start + task_size]
        task: Task = [[] for _ in group]
        for entries, own, order in zip(required, numbers, orders, strict=True):
            places = own.searchsorted(group)
            for row in np.flatnonzero(own.searchsorted(group, "right") > places).tolist():
                clip = int(entries.to_make[order[places[row]]])
                task[row].append(
                    EntryToMake(entries.stream.config.name, entries.feature_index, clip)
                )
        yield task


def batched_call(stored: StoredFeature) -> BatchedCall | None:
    """Return the call of the function that makes this feature, if that takes batches."""
    call = stored.feature.call if isinstance(stored.feature, FunctionFeature) else None
    return call if isinstance(call, BatchedCall) else None


def _batches(
    required: Sequence[RequiredEntries], numbers: Sequence[Ints]
) -> tuple[list[Ints], Ints]:
    """Return the clip numbers of each batch, and those of the clips that are in none.

    A clip is read only once, so it is in one batch even if several functions need it. The function
    with the largest batches goes first, and the workers divide those for the others.
    """
    batched = []
    for entries, own in zip(required, numbers, strict=True):
        if len(own) and (call := batched_call(entries.feature)):
            count = sum(1 for _ in call.cut_into_batches(entries.stream.table, entries.to_make))
            batched.append((len(own) / count, call, entries, own))
    batches: list[Ints] = []
    rest = np.unique(np.concatenate(numbers))
    for _, call, entries, own in sorted(batched, key=lambda each: -each[0]):
        is_free = np.isin(own, rest)
        free, clips = own[is_free], entries.to_make[is_free]
        batches += [free[rows] for rows in call.cut_into_batches(entries.stream.table, clips)]
        rest = np.setdiff1d(rest, free, assume_unique=True)
    return batches, rest


def keys_digest(streams: Sequence[Stream]) -> str:
    """Hash all store keys. If two processes agree on this, a task means the same to both."""
    hasher = hashlib.blake2b()
    for stream in streams:
        for feature in stream.builder.stored:
            hasher.update(feature.key.encode() + feature.clip_keys.tobytes())
    return hasher.hexdigest()


def _global_clip_numbers(entries: RequiredEntries, corpus_starts: dict[str, int]) -> Ints:
    """Number the clips to make so that a clip has the same number in every stream.

    `corpus_starts` holds the first number of each corpus. New corpora are added to it.
    """
    table = entries.stream.table
    shifts, first_clip = [], 0
    for corpus in table.corpora:
        shifts.append(corpus_starts.setdefault(corpus.name, len(corpus_starts) << 40) - first_clip)
        first_clip += len(corpus.index)
    numbers: Ints = entries.to_make + np.array(shifts)[table.corpus_numbers(entries.to_make)]
    return numbers


def _used_clips(stream: Stream) -> dict[StoredFeature, Mask]:
    """For each stored feature, mark the stream's clips that need it.

    A clip does not need a feature that is only the fallback for an array that its corpus has.
    """
    table, builder = stream.table, stream.builder
    everything = Examples(table, np.arange(len(table)))
    used = {feature: np.zeros(len(table), dtype=bool) for feature in builder.stored}

    def visit(feature: Feature, clips: Mask) -> None:
        if isinstance(feature, StoredFeature):
            used[feature] |= clips
        if isinstance(feature, ArrayWithFallback):
            array, fallback = feature.inputs
            visit(fallback, clips & (array.lengths(everything) == MISSING))
        else:
            for source in feature.inputs:
                visit(source, clips)

    is_served = np.zeros(len(table), dtype=bool)
    is_served[stream.filter_result.clips] = True
    for feature in (*builder.features.values(), *builder.losses.values()):
        visit(feature, is_served)
    return used
