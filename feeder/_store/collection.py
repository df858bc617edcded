"""The entries that one set of settings made, and the writing of new ones."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock
from numpy.typing import ArrayLike, NDArray

from feeder._core.errors import DataError
from feeder._io.cache_files import locked, write_atomically
from feeder._store import files
from feeder._store.rows import FAILURE, ROW, Keys, PendingEntry, array_entry, as_keys, failure_entry
from feeder._store.snapshot import CollectionSnapshot, DamagedEntryError, LookupResult

# What a kill can lose. Writing in batches spares the disk's syncs and the lock.
FLUSH_SECONDS = 1.0
FLUSH_BYTES = 32 << 20


class FeatureCollection:
    """Arrays by 128-bit key, for any number of threads, processes and hosts.

    The first value to be flushed under a key stays. Only a damaged entry can be replaced,
    or a failure by an array.
    """

    def __init__(self, folder: Path, description: str) -> None:
        self.folder = folder
        self.description = description
        self._snapshot = CollectionSnapshot(folder)
        self._announcement: BaseFileLock | None = None
        self._pending: dict[bytes, PendingEntry] = {}
        self._pending_bytes = 0
        self._timer: threading.Timer | None = None
        self._unreported: DataError | None = None
        self._putting = threading.Lock()
        self._refreshing = threading.Lock()
        self._flushing = threading.RLock()
        self.refresh()

    def find(self, keys: Keys) -> LookupResult:
        """Look up `keys` [n, 2] among the entries flushed here or seen by a refresh."""
        return LookupResult(self._snapshot, as_keys(keys))

    def get(self, key: Keys) -> NDArray[Any] | str | None:
        """The array or the failure's message under `key`, flushed or not."""
        keys = as_keys([key])
        pending = self._pending.get(keys.tobytes())  # first, lest a flush hide it from both
        found = self.find(keys)
        try:
            if found.present[0]:
                return found.read(0)
        except DamagedEntryError:
            if pending is None:
                raise
        return pending.value if pending else found.failure(0)

    def put(self, key: Keys, array: ArrayLike) -> None:
        """Keep a copy of `array`. It reaches the disk with the next flush, which comes unasked."""
        self._add(key, array_entry(key, array))

    def put_failure(self, key: Keys, message: str) -> None:
        """Keep why there can be no array under `key`."""
        self._add(key, failure_entry(key, message))

    def flush(self) -> None:
        """Write all that was put. If the disk refuses, that is dropped and DataError raised."""
        with self._flushing:
            with self._putting:
                batch, self._pending_bytes = dict(self._pending), 0
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            try:
                if batch:
                    self._write(list(batch.values()))
            finally:
                with self._putting:
                    self._pending = {
                        key: entry
                        for key, entry in self._pending.items()
                        if entry is not batch.get(key)
                    }
            error, self._unreported = self._unreported, None
            if error:
                raise error

    def refresh(self) -> None:
        """Take in what other processes have flushed."""
        with self._refreshing:
            with suppress(OSError):
                if self._announcement is None and self.folder.is_dir():
                    self._announcement = files.announce_reader(self.folder)
            self._snapshot = self._snapshot.refreshed()

    def _add(self, key: Keys, entry: PendingEntry) -> None:
        name = as_keys([key]).tobytes()
        with self._putting:
            earlier = self._pending.get(name)
            if earlier is None or _is_failure(earlier) > _is_failure(entry):
                self._pending[name] = entry
                self._pending_bytes += len(entry.data) + ROW.itemsize
            if self._timer is None:
                self._timer = threading.Timer(FLUSH_SECONDS, self._flush_unasked)
                self._timer.daemon = False  # so that an orderly exit loses nothing
                self._timer.start()
        if self._pending_bytes >= FLUSH_BYTES or self._unreported:
            self.flush()

    def _flush_unasked(self) -> None:
        with self._flushing:
            try:
                self.flush()
            except DataError as error:
                self._unreported = error

    def _write(self, entries: list[PendingEntry]) -> None:
        remedy = "Free some space, or move the store. What it held before is kept."
        with locked(self.folder), files.explaining("write to", self.folder, remedy):
            self.refresh()
            snapshot = self._snapshot
            rows = np.frombuffer(b"".join(entry.row for entry in entries), ROW)
            wanted = [
                index
                for index, number in enumerate(snapshot.locate(rows["key"]).tolist())
                if number < 0
                or (snapshot.rows["kind"][number] == FAILURE and not _is_failure(entries[index]))
                or not snapshot.is_intact(number)
            ]
            if not wanted:
                return
            if not (path := self.folder / files.DESCRIPTION).exists():
                write_atomically(path, self.description.encode(errors="backslashreplace"))
            # Values reach the disk before their rows, so no crash leaves a row without them.
            rows = rows[wanted]
            files.write_values(self.folder, rows, (entries[index].data for index in wanted))
            table = snapshot.table.path if snapshot.table else self.folder / "1.table"
            with files.appending(table) as file:
                file.write(rows.tobytes())
            self.refresh()


def _is_failure(entry: PendingEntry) -> bool:
    return isinstance(entry.value, str)
