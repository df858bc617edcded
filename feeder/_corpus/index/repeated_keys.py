"""Gives ids to clips in tar shards whose keys repeat, as where every shard counts from 000000."""

import os
import zlib
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np

from feeder._codecs.audio_info import AUDIO_INFO_DTYPE
from feeder._core.arrays import Ints, Mask
from feeder._core.parallel import parallel_map
from feeder._corpus.columns import StringColumn, encode, name_hashes
from feeder._corpus.index.large_arrays import StringJoiner, find_repeats, row_blocks
from feeder._corpus.index.listing import CorpusListing
from feeder._corpus.index.probing import ProbeResults
from feeder._io.failures import read_error
from feeder._io.remote import PARALLEL_REQUESTS
from feeder._io.source import open_source

_COMPARED_CLIPS = 3  # of each shard


def with_shard_names(
    ids: StringColumn, listing: CorpusListing, probes: ProbeResults, keep: Mask
) -> StringColumn:
    """The first clip with a key keeps it. Later ones get "001.tar/key", "001.tar/key#2" and so on.

    So an id does not change when later shards are added. A copy of an earlier clip gets that
    clip's id, and is then left out as a duplicate.
    """
    if listing.tar_root is None:
        return ids
    hashes = listing.id_hashes if ids is listing.ids else name_hashes(ids)
    repeats, firsts = find_repeats(keep, hashes)
    if not len(repeats):
        return ids
    shares_key = np.zeros(len(keep), bool)
    shares_key[repeats] = shares_key[firsts] = True
    originals = _find_copies(shares_key, hashes.view(np.int64), listing, probes)
    is_repeat = np.zeros(len(keep), bool)
    is_repeat[repeats] = True

    turns = np.ones(len(keep), np.int32)
    is_own = shares_key & (originals == np.arange(len(keep)))
    again, first = find_repeats(is_own, hashes, *listing.path_hashes.T)
    counts = Counter[int]()
    for row, earlier in zip(again.data, first.data, strict=True):
        counts[earlier] += 1
        turns[row] += counts[earlier]

    def id_of(row: int) -> bytes:
        if not is_repeat[row]:
            return encode(ids[row])
        shard = probes.paths[row].removeprefix(listing.tar_root or "").replace(os.sep, "/")
        turn = f"#{turns[row]}" if turns[row] > 1 else ""
        return f"{shard.lstrip('/')}/{ids[row]}{turn}".encode(errors="backslashreplace")

    joiner = StringJoiner(listing.folder)
    for block in row_blocks(len(ids)):
        joiner.extend(list(map(id_of, originals[block].tolist())))
    return joiner.finish()


def _find_copies(among: Mask, ids: Ints, listing: CorpusListing, probes: ProbeResults) -> Ints:
    """For each row, returns the earlier row of which it is a copy, or else the row itself."""
    sizes = probes.audio_infos.reshape(-1).view(AUDIO_INFO_DTYPE)["length"]
    contents = np.zeros(len(among), np.int64)
    for row in np.flatnonzero(among).data:
        span = f"{listing.starts[row]} {listing.channels[row]} "
        contents[row] = zlib.crc32(encode(span + listing.texts[row]))
    for column in listing.arrays.columns.values():
        contents[column.rows] = contents[column.rows] * 1_000_003 + column.checksums
    rows, earlier = find_repeats(among, ids, sizes, probes.frames, contents)

    def read(row: int) -> bytes:
        path = probes.paths[row]
        try:
            with closing(open_source(path)) as source:
                return source.read(probes.offsets.item(row), sizes.item(row))
        except OSError as error:
            raise read_error(path, error) from error

    def are_copies(pairs: list[int]) -> bool:
        """Clips of a fixed length without text look alike, so some of their audio is compared."""
        sample = pairs[:: -(-len(pairs) // _COMPARED_CLIPS)]
        with_audio = [at for at in sample if listing.has_file[rows[at]]]
        return all(read(rows.item(at)) == read(earlier.item(at)) for at in with_audio)

    by_shard = defaultdict[int, list[int]](list)
    for at, shard in enumerate(listing.path_hashes[rows, 0].tolist()):
        by_shard[shard].append(at)
    shards, originals = list(by_shard.values()), np.arange(len(among))
    verdicts = parallel_map(are_copies, shards, PARALLEL_REQUESTS, None)
    for pairs, is_copy in zip(shards, verdicts, strict=True):
        if is_copy:
            originals[rows[pairs]] = earlier[pairs]
    return originals
