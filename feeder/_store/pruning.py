"""Removing entries. Those that stay move to new files, so no file changes under a reader."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from feeder._io.cache_files import locked, write_atomically
from feeder._store import files
from feeder._store.rows import Keys, Rows
from feeder._store.snapshot import CollectionSnapshot


def size_of(folder: Path) -> int:
    """The bytes in a collection's files."""
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def prunable_bytes(folder: Path, keep: Keys) -> int:
    snapshot = CollectionSnapshot(folder).refreshed()
    rows = snapshot.rows[snapshot.current(keep)]
    if not len(rows):
        return size_of(folder)
    values = int(files.aligned_sizes(rows[rows["segment"] > 0]).sum())
    description = sum(path.stat().st_size for path in folder.glob(files.DESCRIPTION))
    return max(0, size_of(folder) - rows.nbytes - values - description)


def prune(folder: Path, keep: Keys) -> int:
    """Remove every entry but those of `keep`, and return the bytes freed."""
    remedy = "Pruning needs room to copy what stays of one file. Free some space and run it again."
    with locked(folder), files.explaining("prune", folder, remedy):
        before = size_of(folder)
        rows, is_whole_table, wasteful = _survey(folder, keep)
        _delete(folder, folder.glob(".*.tmp"))
        if not len(rows):
            # The lock's file stays, or two writers could each hold one of its name.
            tables, segments = files.numbered(folder, "table"), files.numbered(folder, "data")
            _delete(folder, [*tables.values(), *segments.values(), folder / files.DESCRIPTION])
            return before - size_of(folder)
        # One segment at a time, the emptiest first, so that little free space is needed.
        first = max([0, *wasteful]) + 1
        if is_whole_table:
            _delete_unused(folder, rows)
        else:
            _publish(folder, rows)
        for segment in wasteful:
            if (rows["segment"] == segment).any():
                rows = _move(folder, rows, segment, first)
                _publish(folder, rows)
        return max(0, before - size_of(folder))


def _survey(folder: Path, keep: Keys) -> tuple[Rows, bool, list[int]]:
    """The rows to keep, whether the table is just those, and the segments that hold more."""
    snapshot = CollectionSnapshot(folder).refreshed()
    rows = snapshot.rows[snapshot.current(keep)]
    sizes = files.aligned_sizes(rows)
    used = {number: sizes[rows["segment"] == number].sum() for number in snapshot.segments}
    wasteful = [n for n, segment in snapshot.segments.items() if used[n] < len(segment.memory)]
    is_whole_table = snapshot.table is not None and len(snapshot.table.memory) == rows.nbytes
    return rows, is_whole_table, sorted(wasteful, key=used.__getitem__)


def _move(folder: Path, rows: Rows, segment: int, first: int) -> Rows:
    """Copy the intact entries out of `segment`, and return all the rows as they are then."""
    snapshot = CollectionSnapshot(folder).refreshed()
    inside = rows["segment"] == segment
    numbers = [n for n in snapshot.locate(rows["key"][inside]).tolist() if snapshot.is_intact(n)]
    moved = snapshot.rows[numbers]
    files.write_values(folder, moved, (snapshot.read(n).tobytes() for n in numbers), first)
    return np.concatenate([rows[~inside], moved])


def _publish(folder: Path, rows: Rows) -> None:
    # Under a new name, since Windows cannot replace a file that is mapped.
    write_atomically(folder / f"{max(files.numbered(folder, 'table')) + 1}.table", rows.tobytes())
    files.sync_names(folder)
    _delete_unused(folder, rows)


def _delete_unused(folder: Path, rows: Rows) -> None:
    used = set(np.unique(rows["segment"]).tolist())
    unused = [path for n, path in files.numbered(folder, "data").items() if n not in used]
    _delete(folder, [*list(files.numbered(folder, "table").values())[:-1], *unused])


def _delete(folder: Path, paths: Iterable[Path]) -> None:
    """Files in use on another host, or on Windows, are left for the next prune."""
    if not files.is_read_elsewhere(folder):
        with suppress(PermissionError):
            for path in paths:
                path.unlink(missing_ok=True)
