"""The top level of the feature store: opening collections, measuring them and pruning them."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from feeder._core.errors import DataError
from feeder._io.cache_files import write_atomically
from feeder._store import files, pruning
from feeder._store.collection import FeatureCollection
from feeder._store.rows import FAILURE, Keys, as_keys
from feeder._store.snapshot import CollectionSnapshot

log = logging.getLogger("feeder")

_KEY = re.compile(r"[0-9a-f]+")
_USERS_FOLDER = "users-v1"  # it has one file for each config that has used the store


@dataclass(frozen=True)
class CollectionUsage:
    """The disk usage and the number of entries of one collection in the feature store."""

    key: str
    description: str
    entries: int  # including failures
    failures: int
    bytes: int
    used: int = 0  # how many entries have one of the keys that the caller uses


class FeatureStore:
    """A folder of precomputed features, with one collection for each feature and its settings.

    A collection's key is a digest of the settings that its values depend on.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._collections: dict[str, FeatureCollection] = {}
        self._lock = threading.Lock()

    def collection(self, key: str, description: str) -> FeatureCollection:
        """Open a collection. Nothing is created on disk before its first flush."""
        if not _KEY.fullmatch(key):
            raise ValueError(f"A collection's key must be lower-case hexadecimal, not {key!r}.")
        with self._lock:
            if key not in self._collections:
                self._collections[key] = FeatureCollection(self.folder / key, description)
            return self._collections[key]

    def usage(self, used: Mapping[str, Keys] | None = None) -> list[CollectionUsage]:
        """Measure every collection. `used` gives the entry keys in use, by collection."""
        usages = []
        for folder in self._collection_folders():
            _reader_lock = files.take_reader_lock(folder)  # held while the files are read
            snapshot = CollectionSnapshot(folder).refreshed()
            type_codes = snapshot.rows["type_code"][snapshot.live_rows()]
            description = ""
            with suppress(OSError):
                description = (folder / files.DESCRIPTION_FILE).read_text("utf-8", "replace")
            failures, size = int((type_codes == FAILURE).sum()), pruning.folder_size(folder)
            in_use = len(snapshot.live_rows(as_keys((used or {}).get(folder.name, []))))
            usages.append(
                CollectionUsage(folder.name, description, len(type_codes), failures, size, in_use)
            )
        return usages

    def prune(self, keep: Mapping[str, Keys], *, dry_run: bool = False) -> int:
        """Remove all but the entries in `keep`, by collection, and return the bytes freed.

        Readers keep what they have found. A collection in use on another host is left alone.
        """
        prune = pruning.prunable_bytes if dry_run else pruning.prune
        freed = 0
        # Whole collections go first: that needs no free space, and makes some.
        for folder in sorted(self._collection_folders(), key=lambda folder: folder.name in keep):
            if files.has_remote_reader(folder):
                log.warning("%s is in use on another host, so it is not pruned.", folder)
            else:
                freed += prune(folder, as_keys(keep.get(folder.name, [])))
        return freed

    def add_user(self, user: Path) -> None:
        """Record that a config uses this store, so that nobody prunes its entries by accident."""
        with suppress(DataError, OSError):  # a read-only store can still be served from
            if not (record := self._user_file(user)).exists():
                write_atomically(record, os.fsencode(user))

    def users(self) -> list[Path]:
        """Return the paths of the configs that have used this store."""
        records = self.folder.glob(f"{_USERS_FOLDER}/[0-9a-f]*")
        return sorted(Path(os.fsdecode(record.read_bytes())) for record in records)

    def forget_user(self, user: Path) -> None:
        self._user_file(user).unlink(missing_ok=True)

    def _user_file(self, user: Path) -> Path:
        return (
            self.folder
            / _USERS_FOLDER
            / hashlib.blake2b(os.fsencode(user), digest_size=8).hexdigest()
        )

    def _collection_folders(self) -> list[Path]:
        """Find collections by their version files, since a user's folder may have a hex name."""
        version_files = self.folder.glob("*/v[0-9]*.txt")
        return sorted({file.parent for file in version_files if _KEY.fullmatch(file.parent.name)})
