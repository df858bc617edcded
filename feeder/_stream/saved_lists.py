"""Append-only lists that the cache keeps for a config's corpora from run to run.

They keep the ids of symbols and speakers, and the dev set, stable while a corpus grows.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from feeder._core.errors import DataError
from feeder._core.settings import digest
from feeder._io.cache_files import write_atomically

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
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{_CORPORA_FILE}.lock"):
        is_new = not (folder / _CORPORA_FILE).exists()
        if is_new and (earlier := _find_predecessor(folder.parent, our_digests)):
            for file in earlier.glob("*.json"):
                if not (folder / file.name).exists():
                    write_atomically(folder / file.name, file.read_bytes())
        write_atomically(folder / _CORPORA_FILE, json.dumps(pairs).encode())


def extend_list(path: Path, entries: Iterable[str] = (), initial: Sequence[str] = ()) -> list[str]:
    """Append the `entries` that the list at `path` lacks, and return the whole list.

    A list that does not exist yet starts as `initial`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        saved = _read(path) if path.exists() else list(initial)
        if new := sorted(set(entries).difference(saved), key=_natural_order):
            saved += new
            write_atomically(path, json.dumps({"version": FORMAT_VERSION, "list": saved}).encode())
    return saved


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Sort "p2" before "p10", so that speakers named 0 to n get those numbers as their ids."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _read(path: Path) -> list[str]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] == FORMAT_VERSION:
            return list(saved["list"])
    except (ValueError, KeyError, TypeError):
        pass
    raise DataError(
        f"{path} is damaged, or from a newer Feeder. It keeps ids stable as a corpus grows: "
        "restore it, or delete it to number the entries afresh."
    )


def _find_predecessor(root: Path, our_digests: list[str]) -> Path | None:
    """Find the best folder to inherit from, among those whose corpora we all have.

    The folder with the most corpora wins, then the one with our earliest corpus, then the newest.
    """
    ranked = []
    for file in root.glob(f"*/{_CORPORA_FILE}"):
        # For a corpus that we do not have, `min` gets no values and raises ValueError.
        with contextlib.suppress(OSError, ValueError):
            positions = [
                min(our_digests.index(value) for value in pair if value in our_digests)
                for pair in json.loads(file.read_bytes())
            ]
            ranked.append((len(positions), -min(positions), file.stat().st_mtime, file.parent))
    return max(ranked)[-1] if ranked else None
