"""Removes entries from a collection.

The entries that stay are copied to new files, so no file changes while a reader has it open.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from feeder._io.cache_files import locked, write_atomically
from feeder._store import files
from feeder._store.rows import Keys, Rows
from feeder._store.snapshot import CollectionSnapshot


def folder_size(folder: Path) -> int:
    """Return the total size of a collection's files, in bytes."""
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def prunable_bytes(folder: Path, keep: Keys) -> int:
    """Return the bytes that `prune` would free."""
    snapshot = CollectionSnapshot(folder).refreshed()
    rows = snapshot.rows[snapshot.live_rows(keep)]
    if not len(rows):
        return folder_size(folder)
    values = int(files.aligned_sizes(rows[rows["segment"] > 0]).sum())
    description = sum(path.stat().st_size for path in folder.glob(files.DESCRIPTION_FILE))
    return max(0, folder_size(folder) - rows.nbytes - values - description)


def prune(folder: Path, keep: Keys) -> int:
    """Remove every entry but those of `keep`, and return the bytes freed."""
    remedy = (
        "Pruning needs free space, because it copies the values that it keeps, one file at a time. "
        "Free some space and run it again."
    )
    with (
        locked(folder, "prune the feature store"),
        files.explain_os_errors("prune", folder, remedy),
    ):
        before = folder_size(folder)
        rows, is_table_compact, to_compact = _scan(folder, keep)
        _delete(folder, folder.glob(".*.tmp"))
        if not len(rows):
            # The lock file stays, or two writers could lock different files of the same name.
            tables, segments = (
                files.numbered_files(folder, "table"),
                files.numbered_files(folder, "data"),
            )
            _delete(folder, [*tables.values(), *segments.values(), folder / files.DESCRIPTION_FILE])
            return before - folder_size(folder)
        min_segment = max([0, *to_compact]) + 1
        if is_table_compact:
            _delete_unused(folder, rows)
        else:
            _write_table(folder, rows)
        # Segments are copied one at a time, the emptiest first, so little free space is needed.
        for segment in to_compact:
            if (rows["segment"] == segment).any():
                rows = _copy_out(folder, rows, segment, min_segment)
                _write_table(folder, rows)
        return max(0, before - folder_size(folder))


def _scan(folder: Path, keep: Keys) -> tuple[Rows, bool, list[int]]:
    """Find out what pruning has to do.

    Returns the rows to keep, whether the table holds only those, and the segments that also hold
    other values, the emptiest first.
    """
    snapshot = CollectionSnapshot(folder).refreshed()
    rows = snapshot.rows[snapshot.live_rows(keep)]
    sizes = files.aligned_sizes(rows)
    used = {number: sizes[rows["segment"] == number].sum() for number in snapshot.segments}
    to_compact = [n for n, segment in snapshot.segments.items() if used[n] < len(segment.memory)]
    is_table_compact = snapshot.table is not None and len(snapshot.table.memory) == rows.nbytes
    return rows, is_table_compact, sorted(to_compact, key=used.__getitem__)


def _copy_out(folder: Path, rows: Rows, segment: int, min_segment: int) -> Rows:
    """Copy the intact entries out of `segment`, and return all rows with the new positions."""
    snapshot = CollectionSnapshot(folder).refreshed()
    inside = rows["segment"] == segment
    numbers = [n for n in snapshot.find_rows(rows["key"][inside]).tolist() if snapshot.is_intact(n)]
    moved = snapshot.rows[numbers]
    values = (snapshot.read(number).tobytes() for number in numbers)
    files.write_values(folder, moved, values, min_segment)
    return np.concatenate([rows[~inside], moved])


def _write_table(folder: Path, rows: Rows) -> None:
    # The table gets a new name, because Windows cannot replace a file that is mapped.
    write_atomically(
        folder / f"{max(files.numbered_files(folder, 'table')) + 1}.table", rows.tobytes()
    )
    files.sync_folder(folder)
    _delete_unused(folder, rows)


def _delete_unused(folder: Path, rows: Rows) -> None:
    used = set(np.unique(rows["segment"]).tolist())
    unused = [path for n, path in files.numbered_files(folder, "data").items() if n not in used]
    _delete(folder, [*list(files.numbered_files(folder, "table").values())[:-1], *unused])


def _delete(folder: Path, paths: Iterable[Path]) -> None:
    """Delete files. Those in use on another host, or on Windows, are left for the next prune."""
    if not files.has_remote_reader(folder):
        with suppress(PermissionError):
            for path in paths:
                path.unlink(missing_ok=True)
