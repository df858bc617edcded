"""Hashes that change when a clip's files change, so that stale stored features are noticed.

There are two parts. `metadata_hashes` covers names, sizes, times and offsets, and needs only the
index. But those can be equal for the clean and the noisy copy of a corpus, so `content_hashes` also
covers a few bytes of each clip. It reads them once for each version of a file.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Arrays, UInt64s
from feeder._core.parallel import parallel_map
from feeder._corpus.columns import PathColumn, StringColumn, name_hashes
from feeder._corpus.index.array_columns import ARRAY_LOCATION_DTYPE, INLINE
from feeder._io.cache_files import UnwritableError, load_arrays, locked, save_arrays
from feeder._io.os_errors import raising_if_passing
from feeder._io.remote import is_url
from feeder._io.source import open_source
from feeder._sampling.rng import splitmix64

Hashes = NDArray[np.uint64]
"""A 128-bit hash for each row, as [rows, 2]."""

FileRange = tuple[str, int, int]
"""A path, and the offset and length of a clip's bytes. A length of 0 means the whole file."""

# The record of `PACKED_AUDIO_INFO`. `in_file` is the offset, length, size and modification time.
_AUDIO_INFO_DTYPE = np.dtype([("header", "V24"), ("in_file", "<i8", 4)])

_CONTENT_HASHES_FILE = "marks-1.arrays"
_BLOCKS_PER_CLIP, _BLOCK_BYTES = 3, 512
_READER_THREADS = 16
_CLIPS_TO_RECHECK = 16
_UNREAD = 0  # in place of a content hash
_HAS_ETAG = 1  # the stamp of an object in a store covers its content already


def metadata_hashes(
    arrays: Arrays, array_names: Iterable[str], root: Path, cache_folder: Path
) -> Hashes:
    """Hash what the index knows about each clip's audio and its arrays `array_names`.

    Paths are relative to `root`, or to `cache_folder` for files in it, so the corpus may move.
    """
    in_file = arrays["layouts"].reshape(-1).view(_AUDIO_INFO_DTYPE)["in_file"]
    numbers = (arrays[name] for name in ("starts", "frames", "channels", "sample_rates"))
    hashes = _mix(_path_hashes(arrays, "", root, cache_folder), *in_file.T, *numbers)
    files = None
    for name in array_names:
        if files is None:
            paths = _path_hashes(arrays, "array_files.", root, cache_folder)
            # The extra last row is for `INLINE` arrays, which are in the index itself.
            files = np.zeros((len(paths) + 1, 2), np.uint64)
            files[:-1] = _mix(paths, *arrays["array_files.stamps"].T)
        locations = arrays[f"arrays.{name}.places"].view(ARRAY_LOCATION_DTYPE)
        lengths = arrays[f"arrays.{name}.lengths"]
        with_array = _mix(
            hashes ^ files[locations["file"]],
            name_hashes([name]),
            lengths,
            arrays[f"arrays.{name}.checksums"],
            locations["packed"][:, 0],
            # The offset of an inline array depends on the other clips, so it is left out.
            np.where(locations["file"] == INLINE, 0, locations["offset"]),
        )
        hashes = np.where(lengths[:, None] < 0, hashes, with_array)
    return hashes


def content_hashes(
    cache_folder: Path, versions: UInt64s, range_of: Callable[[int], FileRange]
) -> UInt64s:
    """Hash a few blocks of each clip's bytes, and cache the hashes in the corpus's `cache_folder`.

    `versions` identifies the current version of each clip's file, and is the key in that cache.
    """
    cache_file = cache_folder / _CONTENT_HASHES_FILE
    hashes = _load_content_hashes(cache_file, versions)
    is_stale = _is_another_copy(hashes, range_of)
    rows = np.flatnonzero((hashes == _UNREAD) | is_stale).tolist()
    if rows:
        found = parallel_map(lambda row: _hash_content(*range_of(row)), rows, _READER_THREADS, None)
        new = np.fromiter(found, np.uint64, len(rows))
        new = np.where(new == _UNREAD, hashes[rows], new)
        if np.array_equal(new, hashes[rows]):
            return hashes
        hashes[rows] = new
        with suppress(UnwritableError), locked(cache_folder, "save the hashes of a corpus"):
            # Earlier versions stay, since a run may be on a snapshot whose files are gone.
            old = load_arrays(cache_file) or {"versions": versions[:0], "marks": hashes[:0]}
            known, first = np.unique(np.append(versions, old["versions"]), return_index=True)
            marks = np.append(hashes, old["marks"])[first]
            del old  # Windows cannot replace a file that is mapped.
            save_arrays(cache_file, {"versions": known, "marks": marks})
    return hashes


def _path_hashes(arrays: Arrays, prefix: str, root: Path, cache_folder: Path) -> Hashes:
    """Hash each path with its folder: files in two folders may share a name, size and time."""
    paths = PathColumn(arrays, prefix)
    folders = StringColumn.of(_relative(name, root, cache_folder) for name in paths.folders.names)
    return _mix(_string_hashes(paths.names), *_string_hashes(folders)[paths.folders.codes].T)


def _relative(folder: str, root: Path, cache_folder: Path) -> str:
    if is_url(folder):
        return folder.removeprefix(f"{root}/")
    try:
        start = cache_folder if folder.startswith(f"{cache_folder}{os.sep}") else root
        return folder if is_url(start) else os.path.relpath(folder, start).replace(os.sep, "/")
    except ValueError:  # on another drive
        return folder


def _string_hashes(strings: StringColumn) -> Hashes:
    data, digests = strings.data.data, bytearray()
    for start, stop in pairwise(strings.offsets.data):
        digests += hashlib.blake2b(data[start:stop], digest_size=16).digest()
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def _mix(hashes: Hashes, *columns: NDArray[Any]) -> Hashes:
    """Mix columns into hashes. Each step is a bijection, so one changed number always shows."""
    left, right = hashes.T
    for column in columns:
        left = splitmix64(left ^ column.astype(np.uint64)) + right
        right = splitmix64(right ^ left)
    return np.column_stack((left, right))


def _load_content_hashes(cache_file: Path, versions: UInt64s) -> UInt64s:
    hashes = np.full_like(versions, _UNREAD)
    if cached := load_arrays(cache_file):
        at = cached["versions"].searchsorted(versions).clip(max=len(cached["versions"]) - 1)
        is_cached = cached["versions"][at] == versions
        hashes[is_cached] = cached["marks"][at[is_cached]]
    return hashes


def _is_another_copy(hashes: UInt64s, range_of: Callable[[int], FileRange]) -> bool:
    """Recheck a few clips, in case a copy with the same names, sizes and times took their place."""
    known = np.flatnonzero(hashes != _UNREAD)
    for row in known[:: len(known) // _CLIPS_TO_RECHECK + 1].tolist():
        path, offset, length = range_of(row)
        # Without a length, the file may be a list of clips, which can grow without changing any.
        if length and _hash_content(path, offset, length) not in (_UNREAD, hashes.item(row)):
            return True
    return False


def _hash_content(path: str, offset: int, length: int) -> int:
    if is_url(path):
        return _HAS_ETAG
    hasher = hashlib.blake2b(digest_size=8)
    try:
        with raising_if_passing(path), closing(open_source(path)) as source:
            length = length or source.size
            for block in range(1, _BLOCKS_PER_CLIP + 1):
                start = length * block // (_BLOCKS_PER_CLIP + 1)
                hasher.update(source.read(offset + start, min(_BLOCK_BYTES, length - start)))
    except OSError:
        return _UNREAD
    return int.from_bytes(hasher.digest(), "little")
