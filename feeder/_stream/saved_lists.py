"""Append-only lists that the cache keeps for a config's corpora from run to run.

They keep the ids of symbols and speakers, and the dev set, stable while a corpus grows.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from feeder._core.errors import DataError
from feeder._core.settings import digest
from feeder._io.cache_files import UnwritableError, locked, record_use, write_atomically
from feeder._io.os_errors import raising_if_passing

FORMAT_VERSION = 1

# These are names of files and folders in users' caches, so their values must not change.
SYMBOLS = "symbols"
SPEAKERS = "speakers"
HELD_OUT = "held-out"
_ROOT_FOLDER = "memory"
_CORPORA_FILE = "corpora"  # it says which corpora a folder of lists belongs to


def folder_for(cache: Path, corpus_paths: Iterable[str]) -> Path:
    """Return the folder that holds the lists of this set of corpora."""
    return cache / _ROOT_FOLDER / digest(sorted(map(os.fsencode, corpus_paths)))


def set_up_folder(folder: Path, corpora: Mapping[str, str]) -> None:
    """Record which corpora `folder` belongs to, and let a new folder inherit earlier lists.

    A folder is new when a corpus was added or moved. `corpora` maps each path to the digest of its
    index, by which a moved corpus is recognised.
    """
    pairs = [[digest(os.fsencode(path)), index_digest] for path, index_digest in corpora.items()]
    our_digests = [value for pair in pairs for value in pair]
    record, content = folder / _CORPORA_FILE, json.dumps(pairs).encode()
    if (saved := _read_bytes(record)) == content:
        record_use(record)
        return
    try:
        with _locked(record):
            if not record.exists() and (earlier := _find_predecessor(folder.parent, our_digests)):
                for file in earlier.glob("*.json"):
                    if not (folder / file.name).exists():
                        write_atomically(folder / file.name, file.read_bytes())
            write_atomically(record, content)
    except UnwritableError:
        if saved is None:
            raise


def read_all(folder: Path) -> dict[Path, list[str]]:
    """Return the lists in `folder`, except those that are damaged."""
    lists = {}
    for name in (SYMBOLS, SPEAKERS, HELD_OUT):
        for path in folder.glob(f"{name}-*.json"):
            with contextlib.suppress(_DamagedListError):
                if saved := _read(path):
                    lists[path] = saved
    return lists


def save_again_if_deleted(lists: Mapping[Path, list[str]]) -> list[Path]:
    """Put back what `read_all` has returned, so that a deleted cache changes no id.

    Returns the lists that another process has made anew meanwhile, in another order.
    """
    renumbered = []
    for path, entries in lists.items():
        with contextlib.suppress(_DamagedListError):  # it is reported where it is used
            if (_read(path) or [])[: len(entries)] != entries:
                with _locked(path):
                    saved = _read(path) or []
                    if saved == entries[: len(saved)]:
                        _write(path, entries)
                    elif saved[: len(entries)] != entries:
                        renumbered.append(path)
    return renumbered


def extend_list(path: Path, entries: Iterable[str] = (), initial: Sequence[str] = ()) -> list[str]:
    """Append the `entries` that the list at `path` lacks, and return the whole list.

    A list that does not exist yet starts as `initial`.
    """
    wanted = set(entries)
    # A list is replaced as a whole, so reading needs no lock, and works on a read-only disk.
    if wanted.issubset(saved := _read(path) or list(initial)):
        return saved
    with _locked(path):
        saved = _read(path) or list(initial)
        if new := sorted(wanted.difference(saved), key=_natural_order):
            saved += new
            _write(path, saved)
    return saved


class _DamagedListError(DataError):
    pass


def _locked(path: Path) -> contextlib.AbstractContextManager[None]:
    return locked(path.parent, f"update {path.name}", f"{path.name}.lock")


def _write(path: Path, entries: list[str]) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, "list": entries}).encode())


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Sort "p2" before "p10", so that speakers named 0 to n get those numbers as their ids."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _read_bytes(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), raising_if_passing(path):
        return path.read_bytes()
    return None


def _read(path: Path) -> list[str] | None:
    if (content := _read_bytes(path)) is None:
        return None
    try:
        saved = json.loads(content)
        if saved["version"] == FORMAT_VERSION:
            return list(saved["list"])
    except (ValueError, KeyError, TypeError):
        pass
    raise _DamagedListError(
        f"{path} is damaged, or from a newer Feeder. This file keeps ids stable when a corpus "
        "grows. Restore it, or delete it to assign new ids."
    )


def _find_predecessor(root: Path, our_digests: list[str]) -> Path | None:
    """Find the best folder to inherit from, among those whose corpora we all have.

    The folder with the most corpora wins, then the one with our earliest corpus, then the newest.
    """
    ranked = []
    for file in root.glob(f"*/{_CORPORA_FILE}"):
        # For a corpus that we do not have, `min` gets no values and raises ValueError.
        with contextlib.suppress(OSError, ValueError), raising_if_passing(file):
            positions = [
                min(our_digests.index(value) for value in pair if value in our_digests)
                for pair in json.loads(file.read_bytes())
            ]
            ranked.append((len(positions), -min(positions), file.stat().st_mtime, file.parent))
    return max(ranked)[-1] if ranked else None
