"""A hash of a little of each clip's content, read once for each version of its file.

Names, sizes and times alone would take the clean and the noisy copy of a corpus for each other.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feeder._corpus.audio.files import READ_ONLY
from feeder._corpus.parallel import in_parallel
from feeder._corpus.storage import load_arrays, locked, save_arrays
from feeder._plan.chance import Words

# A file, and the offset and the length of a clip's bytes in it; a length of 0 means all of it.
Place = tuple[str, int, int]

_FILE = "marks-1.arrays"
_SPOTS, _SPOT_BYTES = 3, 512
_READERS = 16
_SPOT_CHECKS = 16
_UNREAD = 0


def content_marks(home: Path, versions: Words, place_of: Callable[[int], Place]) -> Words:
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


def _is_swapped(marks: Words, place_of: Callable[[int], Place]) -> bool:
    """Whether such a copy has taken the corpus's place, going by a few of its clips."""
    known = np.flatnonzero(marks != _UNREAD)
    for row in known[:: len(known) // _SPOT_CHECKS + 1].tolist():
        path, offset, length = place_of(row)
        # Without a length it may be a list of clips, whose growth changes none of them.
        if length and _mark(path, offset, length) not in (_UNREAD, marks.item(row)):
            return True
    return False


def _remembered(home: Path, versions: Words) -> Words:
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
