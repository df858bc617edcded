"""A folder of collections, with its size and its pruning."""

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
_USERS = "users-v1"


@dataclass(frozen=True)
class Usage:
    key: str
    description: str
    entries: int  # the failures among them
    failures: int
    bytes: int
    used: int = 0  # the entries among the keys that were asked about


class FeatureStore:
    """Collections, each named by a digest of the settings that shape its values."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._collections: dict[str, FeatureCollection] = {}
        self._opening = threading.Lock()

    def collection(self, key: str, description: str) -> FeatureCollection:
        """Open a collection. Nothing is made on disk before its first flush."""
        if not _KEY.fullmatch(key):
            raise ValueError(f"A collection's key must be lower-case hexadecimal, not {key!r}.")
        with self._opening:
            if key not in self._collections:
                self._collections[key] = FeatureCollection(self.folder / key, description)
            return self._collections[key]

    def usage(self, used: Mapping[str, Keys] | None = None) -> list[Usage]:
        usages = []
        for folder in self._folders():
            _announcement = files.announce_reader(folder)
            snapshot = CollectionSnapshot(folder).refreshed()
            kinds = snapshot.rows["kind"][snapshot.current()]
            description = ""
            with suppress(OSError):
                description = (folder / files.DESCRIPTION).read_text("utf-8", "replace")
            failures, size = int((kinds == FAILURE).sum()), pruning.size_of(folder)
            in_use = len(snapshot.current(as_keys((used or {}).get(folder.name, []))))
            usages.append(Usage(folder.name, description, len(kinds), failures, size, in_use))
        return usages

    def prune(self, keep: Mapping[str, Keys], *, dry_run: bool = False) -> int:
        """Remove all but the entries in `keep`, by collection, and return the bytes freed.

        Readers keep what they have found. A collection in use on another host is left alone.
        """
        prune = pruning.prunable_bytes if dry_run else pruning.prune
        freed = 0
        # Whole collections go first: that needs no free space, and makes some.
        for folder in sorted(self._folders(), key=lambda folder: folder.name in keep):
            if files.is_read_elsewhere(folder):
                log.warning("%s is in use on another host, so it is not pruned.", folder)
            else:
                freed += prune(folder, as_keys(keep.get(folder.name, [])))
        return freed

    def note_user(self, user: Path) -> None:
        """Record whose entries may be here, so that nobody prunes them unawares."""
        with suppress(DataError, OSError):  # a read-only store can still be served from
            if not (record := self._record_of(user)).exists():
                write_atomically(record, os.fsencode(user))

    def users(self) -> list[Path]:
        records = self.folder.glob(f"{_USERS}/[0-9a-f]*")
        return sorted(Path(os.fsdecode(record.read_bytes())) for record in records)

    def forget_user(self, user: Path) -> None:
        self._record_of(user).unlink(missing_ok=True)

    def _record_of(self, user: Path) -> Path:
        return self.folder / _USERS / hashlib.blake2b(os.fsencode(user), digest_size=8).hexdigest()

    def _folders(self) -> list[Path]:
        """Only what this code made: a folder of the user's may have such a name too."""
        marks = self.folder.glob("*/v[0-9]*.txt")
        return sorted({mark.parent for mark in marks if _KEY.fullmatch(mark.parent.name)})
