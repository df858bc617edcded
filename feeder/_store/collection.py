"""Reads and writes the stored entries of one feature."""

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

# New entries are buffered for this long or up to this size, which saves disk syncs and locking.
# A process that is killed loses its buffer.
FLUSH_SECONDS = 1.0
FLUSH_BYTES = 32 << 20


class FeatureCollection:
    """The stored arrays of one feature, as an on-disk map from 128-bit keys to arrays.

    Any number of threads, processes and hosts may use it at once. The first value that is flushed
    under a key stays, except that a damaged entry can be replaced, and an array replaces a failure.
    """

    def __init__(self, folder: Path, description: str) -> None:
        self.folder = folder
        self.description = description
        self._snapshot = CollectionSnapshot(folder)
        self._reader_lock: BaseFileLock | None = None
        self._pending: dict[bytes, PendingEntry] = {}
        self._pending_bytes = 0
        self._timer: threading.Timer | None = None
        self._timer_error: DataError | None = None  # it is raised by the next flush
        self._pending_lock = threading.Lock()
        self._refresh_lock = threading.Lock()
        self._flush_lock = threading.RLock()
        self.refresh()

    def find(self, keys: Keys) -> LookupResult:
        """Look up `keys` [n, 2] among the entries flushed here or seen by a refresh."""
        return LookupResult(self._snapshot, as_keys(keys))

    def get(self, key: Keys) -> NDArray[Any] | str | None:
        """Return the array or the failure's message under `key`, even if it is not flushed yet."""
        keys = as_keys([key])
        # The buffer is checked first, or a flush in between could hide the entry from both lookups.
        pending = self._pending.get(keys.tobytes())
        found = self.find(keys)
        try:
            if found.present[0]:
                return found.read(0)
        except DamagedEntryError:
            if pending is None:
                raise
        return pending.value if pending else found.failure(0)

    def put(self, key: Keys, array: ArrayLike) -> None:
        """Store a copy of `array`. It reaches the disk with the next flush, which is automatic."""
        self._add(key, array_entry(key, array))

    def put_failure(self, key: Keys, message: str) -> None:
        """Store the reason why the array for `key` could not be made."""
        self._add(key, failure_entry(key, message))

    def flush(self) -> None:
        """Write the buffered entries. If that fails, drop them and raise `DataError`."""
        with self._flush_lock:
            with self._pending_lock:
                flushed, self._pending_bytes = dict(self._pending), 0
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            try:
                if flushed:
                    self._write(list(flushed.values()))
            finally:
                with self._pending_lock:
                    self._pending = {
                        key: entry
                        for key, entry in self._pending.items()
                        if entry is not flushed.get(key)
                    }
            error, self._timer_error = self._timer_error, None
            if error:
                raise error

    def refresh(self) -> None:
        """Load the entries that other processes have flushed."""
        with self._refresh_lock:
            with suppress(OSError):
                if self._reader_lock is None and self.folder.is_dir():
                    self._reader_lock = files.take_reader_lock(self.folder)
            self._snapshot = self._snapshot.refreshed()

    def _add(self, key: Keys, entry: PendingEntry) -> None:
        key_bytes = as_keys([key]).tobytes()
        with self._pending_lock:
            earlier = self._pending.get(key_bytes)
            if earlier is None or _is_failure(earlier) > _is_failure(entry):
                self._pending[key_bytes] = entry
                self._pending_bytes += len(entry.data) + ROW.itemsize
            if self._timer is None:
                self._timer = threading.Timer(FLUSH_SECONDS, self._flush_on_timer)
                self._timer.daemon = False  # so that a normal exit loses nothing
                self._timer.start()
        if self._pending_bytes >= FLUSH_BYTES or self._timer_error:
            self.flush()

    def _flush_on_timer(self) -> None:
        with self._flush_lock:
            try:
                self.flush()
            except DataError as error:
                self._timer_error = error

    def _write(self, entries: list[PendingEntry]) -> None:
        remedy = (
            "Free some space, or move the feature store. The values that it already held are not "
            "affected."
        )
        with (
            locked(self.folder, f"store `{self.description}`"),
            files.explain_os_errors("write to", self.folder, remedy),
        ):
            self.refresh()
            snapshot = self._snapshot
            rows = np.frombuffer(b"".join(entry.row for entry in entries), ROW)
            type_codes = snapshot.rows["type_code"]
            to_write = [
                index
                for index, number in enumerate(snapshot.find_rows(rows["key"]).tolist())
                if number < 0
                or (type_codes[number] == FAILURE and not _is_failure(entries[index]))
                or not snapshot.is_intact(number)
            ]
            if not to_write:
                return
            if not (path := self.folder / files.DESCRIPTION_FILE).exists():
                write_atomically(path, self.description.encode(errors="backslashreplace"))
            # Values reach the disk before their rows, so no crash leaves a row without them.
            rows = rows[to_write]
            files.write_values(self.folder, rows, (entries[index].data for index in to_write))
            table = snapshot.table.path if snapshot.table else self.folder / "1.table"
            with files.open_for_append(table) as file:
                file.write(rows.tobytes())
            self.refresh()


def _is_failure(entry: PendingEntry) -> bool:
    return isinstance(entry.value, str)
