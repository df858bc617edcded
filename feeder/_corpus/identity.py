"""Tells whether a clip's bytes on disk are still those that something was computed from."""

import hashlib
import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feeder._corpus.columns import Arrays, Paths, Strings, name_hashes
from feeder._corpus.stored.gathering import INLINE, PLACE_FIELDS
from feeder._plan.chance import scrambled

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
    paths = Paths(arrays, prefix)
    relative = Strings.of(_relative(folder, root, home) for folder in paths.folders.names)
    return _mixed(_hashes(paths.names), *_hashes(relative)[paths.folders.codes].T)


def _relative(folder: str, root: Path, home: Path) -> str:
    try:
        start = home if folder.startswith(f"{home}{os.sep}") else root
        return os.path.relpath(folder, start).replace(os.sep, "/")
    except ValueError:  # on another drive
        return folder


def _hashes(strings: Strings) -> Hashes:
    data, digests = strings.data.data, bytearray()
    for start, stop in pairwise(strings.offsets.data):
        digests += hashlib.blake2b(data[start:stop], digest_size=16).digest()
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def _mixed(hashes: Hashes, *columns: NDArray[Any]) -> Hashes:
    """Each step is a bijection of the 128 bits, so one changed number always changes them."""
    left, right = hashes.T
    for column in columns:
        left = scrambled(left ^ column.astype(np.uint64)) + right
        right = scrambled(right ^ left)
    return np.column_stack((left, right))
