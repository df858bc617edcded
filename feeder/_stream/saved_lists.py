"""What the cache remembers about a config's corpora from run to run: lists that only append."""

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
_CORPORA = "corpora"


def memory_folder(cache: Path, paths: Iterable[str]) -> Path:
    return cache / "memory" / digest(sorted(map(os.fsencode, paths)))


def inherit(folder: Path, corpora: Mapping[str, str]) -> None:
    """Start a new `folder` from the memory of these corpora before one was added or moved.

    `corpora` maps each path to its index's digest, by which a moved corpus is known.
    """
    marks = [[digest(os.fsencode(path)), index] for path, index in corpora.items()]
    known = [mark for pair in marks for mark in pair]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{_CORPORA}.lock"):
        if not (folder / _CORPORA).exists() and (earlier := _predecessor(folder.parent, known)):
            for file in earlier.glob("*.json"):
                if not (folder / file.name).exists():
                    write_atomically(folder / file.name, file.read_bytes())
        write_atomically(folder / _CORPORA, json.dumps(marks).encode())


def remember(path: Path, entries: Iterable[str] = (), first: Sequence[str] = ()) -> list[str]:
    """The list kept at `path`, which starts as `first`, with the new `entries` appended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        known = _recall(path) if path.exists() else list(first)
        if new := sorted(set(entries).difference(known), key=natural_order):
            known += new
            write_atomically(path, json.dumps({"version": FORMAT_VERSION, "list": known}).encode())
    return known


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sorts "p2" before "p10", so that speakers numbered 0..n keep their numbers."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def _recall(path: Path) -> list[str]:
    try:
        kept = json.loads(path.read_bytes())
        if kept["version"] == FORMAT_VERSION:
            return list(kept["list"])
    except (ValueError, KeyError, TypeError):
        pass
    raise DataError(
        f"{path} is damaged, or from a newer Feeder. It keeps ids stable as a corpus grows: "
        "restore it, or delete it to number the entries afresh."
    )


def _predecessor(memories: Path, known: list[str]) -> Path | None:
    """Of the memories whose corpora are all among ours: the one with most, then with our first."""
    ranked = []
    for file in memories.glob(f"*/{_CORPORA}"):
        with contextlib.suppress(OSError, ValueError):
            pairs = json.loads(file.read_bytes())
            places = [min(known.index(mark) for mark in pair if mark in known) for pair in pairs]
            ranked.append((len(places), -min(places), file.stat().st_mtime, file.parent))
    return max(ranked)[-1] if ranked else None
