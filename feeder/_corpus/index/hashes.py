"""Tells whether a clip's bytes on disk are still those that something was computed from."""

import hashlib
import os
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._core.arrays import Arrays, UInt64s
from feeder._core.parallel import in_parallel
from feeder._corpus.columns import PathColumn, StringColumn, name_hashes
from feeder._corpus.index.array_columns import INLINE, PLACE_FIELDS
from feeder._io.cache_files import load_arrays, locked, save_arrays
from feeder._io.source import READ_ONLY
from feeder._sampling.rng import splitmix64

Hashes = NDArray[np.uint64]
"""[rows, 2]."""

_LAYOUT_FIELDS = np.dtype([("signal", "V24"), ("place", "<i8", 4)])


def source_hashes(arrays: Arrays, names: Iterable[str], root: Path, home: Path) -> Hashes:
    """Of the audio and the arrays `names`. Paths count from `root`, or from `home` in the cache."""
    member_size_and_time = arrays["layouts"].reshape(-1).view(_LAYOUT_FIELDS)["place"]
    numbers = (arrays[name] for name in ("starts", "frames", "channels", "sample_rates"))
    hashes = _mixed(_path_hashes(arrays, "", root, home), *member_size_and_time.T, *numbers)
    files = None
    for name in names:
        if files is None:
            paths = _path_hashes(arrays, "array_files.", root, home)
            # The last row stands for the index itself.
            files = np.zeros((len(paths) + 1, 2), np.uint64)
            files[:-1] = _mixed(paths, *arrays["array_files.stamps"].T)
        places = arrays[f"arrays.{name}.places"].view(PLACE_FIELDS)
        lengths = arrays[f"arrays.{name}.lengths"]
        with_array = _mixed(
            hashes ^ files[places["file"]],
            name_hashes([name]),
            lengths,
            arrays[f"arrays.{name}.checksums"],
            places["packed"][:, 0],
            # A place in the index depends on the other clips.
            np.where(places["file"] == INLINE, 0, places["offset"]),
        )
        hashes = np.where(lengths[:, None] < 0, hashes, with_array)
    return hashes


def _path_hashes(arrays: Arrays, prefix: str, root: Path, home: Path) -> Hashes:
    """Folders count too: namesakes in two of them may well share a size and a time."""
    paths = PathColumn(arrays, prefix)
    relative = StringColumn.of(_relative(folder, root, home) for folder in paths.folders.names)
    return _mixed(_hashes(paths.names), *_hashes(relative)[paths.folders.codes].T)


def _relative(folder: str, root: Path, home: Path) -> str:
    try:
        start = home if folder.startswith(f"{home}{os.sep}") else root
        return os.path.relpath(folder, start).replace(os.sep, "/")
    except ValueError:  # on another drive
        return folder


def _hashes(strings: StringColumn) -> Hashes:
    data, digests = strings.data.data, bytearray()
    for start, stop in pairwise(strings.offsets.data):
        digests += hashlib.blake2b(data[start:stop], digest_size=16).digest()
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def _mixed(hashes: Hashes, *columns: NDArray[Any]) -> Hashes:
    """Each step is a bijection of the 128 bits, so one changed number always changes them."""
    left, right = hashes.T
    for column in columns:
        left = splitmix64(left ^ column.astype(np.uint64)) + right
        right = splitmix64(right ^ left)
    return np.column_stack((left, right))


# MERGED: A hash of a little of each clip's content, read once for each version of its file.
# MERGED:
# MERGED: Names, sizes and times alone would take the clean and the noisy copy of a corpus for each other.
# MERGED:


# A file, and the offset and the length of a clip's bytes in it; a length of 0 means all of it.
Place = tuple[str, int, int]

_FILE = "marks-1.arrays"
_SPOTS, _SPOT_BYTES = 3, 512
_READERS = 16
_SPOT_CHECKS = 16
_UNREAD = 0


def content_marks(home: Path, versions: UInt64s, place_of: Callable[[int], Place]) -> UInt64s:
    """`versions` name the clips' files as they are now. `home` keeps the marks of one corpus."""
    marks = _remembered(home, versions)
    is_swapped = _is_swapped(marks, place_of)
    rows = np.flatnonzero((marks == _UNREAD) | is_swapped).tolist()
    if rows:
        found = in_parallel(lambda row: _mark(*place_of(row)), rows, _READERS, None)
        read = np.fromiter(found, np.uint64, len(rows))
        marks[rows] = np.where(read == _UNREAD, marks[rows], read)
        with locked(home):
            # Earlier versions stay, since a run may be on a snapshot whose files are gone.
            old = load_arrays(home / _FILE) or {"versions": versions[:0], "marks": marks[:0]}
            known, first = np.unique(np.append(versions, old["versions"]), return_index=True)
            save_arrays(
                home / _FILE, {"versions": known, "marks": np.append(marks, old["marks"])[first]}
            )
    return marks


def _is_swapped(marks: UInt64s, place_of: Callable[[int], Place]) -> bool:
    """Whether such a copy has taken the corpus's place, going by a few of its clips."""
    known = np.flatnonzero(marks != _UNREAD)
    for row in known[:: len(known) // _SPOT_CHECKS + 1].tolist():
        path, offset, length = place_of(row)
        # Without a length it may be a list of clips, whose growth changes none of them.
        if length and _mark(path, offset, length) not in (_UNREAD, marks.item(row)):
            return True
    return False


def _remembered(home: Path, versions: UInt64s) -> UInt64s:
    marks = np.full_like(versions, _UNREAD)
    if kept := load_arrays(home / _FILE):
        places = kept["versions"].searchsorted(versions).clip(max=len(kept["versions"]) - 1)
        is_kept = kept["versions"][places] == versions
        marks[is_kept] = kept["marks"][places[is_kept]]
    return marks


def _mark(path: str, offset: int, length: int) -> int:
    hasher = hashlib.blake2b(digest_size=8)
    try:
        with os.fdopen(os.open(path, READ_ONLY), "rb", buffering=0) as file:
            length = length or os.fstat(file.fileno()).st_size
            for spot in range(1, _SPOTS + 1):
                start = length * spot // (_SPOTS + 1)
                file.seek(offset + start)
                hasher.update(file.read(min(_SPOT_BYTES, length - start)) or b"")
    except OSError:
        return _UNREAD
    return int.from_bytes(hasher.digest(), "little")
