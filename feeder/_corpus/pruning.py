"""Removes the snapshots of a corpus whose files a trainer replaces in every epoch."""

import shutil
from contextlib import suppress
from pathlib import Path

from feeder._corpus.columns import Arrays
from feeder._corpus.storage import load_arrays
from feeder._corpus.stored.reading import ArrayFiles

KEPT_SNAPSHOTS = 8
"""Ranks may lag, and a run may resume from a recent checkpoint only to call `refresh()`."""
_SAMPLE_FILES = 64


def prune(revisions: list[Path]) -> None:
    """`revisions` holds each snapshot's file. One that can still be served stays at any age."""
    with suppress(OSError):
        newest_first = sorted(revisions, key=lambda file: -file.stat().st_mtime_ns)
        # Older ones have been looked at before, and a corpus that only grows has many.
        for file in newest_first[KEPT_SNAPSHOTS : 2 * KEPT_SNAPSHOTS]:
            arrays = load_arrays(file)
            is_outdated = arrays and _is_mostly_replaced(arrays)
            del arrays  # Windows cannot remove a mapped file
            if is_outdated:
                shutil.rmtree(file.parent, ignore_errors=True)


def _is_mostly_replaced(arrays: Arrays) -> bool:
    if "array_files.stamps" not in arrays:
        return False
    files, count = ArrayFiles(arrays), len(arrays["array_files.stamps"])
    sample = range(0, count, 1 + count // _SAMPLE_FILES)
    return 2 * sum(map(files.is_replaced, sample)) > len(sample)
