"""Removes from the cache what nothing has used for a long time.

A folder's modification time is its last use. Checkpoints name their snapshots, so without the
user's word a folder is removed only if it is marked as disposable. Earlier releases marked nothing.
The lists of symbols and speakers, and the feature store, are never removed here.
"""

import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from feeder._core.once import once
from feeder._io.cache_files import DISPOSABLE, mark, record_use
from feeder._io.mapping import mapped_paths

log = logging.getLogger("feeder")

UNUSED_DAYS = 30
DIGEST = re.compile("[0-9a-f]{32}")
SHARD_LIST = "shards"
"""A file in a corpus's folder, with the names of the shard results that its index is made of."""

_DAY = 24 * 3600
_LAST_PRUNING = "pruned"
# Daemons that cannot write, or are of an earlier release, do not record what they serve. So a
# corpus's snapshots count as unserved only once some daemon has left this file in its folder.
_SERVING_IS_RECORDED = "served"
_REFRESH_ROUNDS = "memory/*/refresh-*.json", "memory/*/start-*.json"  # they count for an hour

_caches: set[Path] = set()


def keep_snapshot(folder: Path) -> None:
    """Record that trainers may get this snapshot, and so may name it in a checkpoint."""
    mark(folder.parent / _SERVING_IS_RECORDED)
    if (marker := folder / DISPOSABLE).exists():
        try:
            marker.unlink(missing_ok=True)
        except OSError as error:
            log.warning(
                "Cannot remove %s: %s. Remove it yourself, or a daemon that can write there may "
                "prune this snapshot %d days after the corpus has changed.",
                *(marker, error.strerror, UNUSED_DAYS),
            )


def prune_daily(cache: Path) -> None:
    """Prune `cache` in the background, once a day for all processes, while this process lives."""
    _caches.add(cache)
    _start_renewing()
    stamp = cache / _LAST_PRUNING
    if not stamp.exists():
        mark(stamp)
    elif _is_unused(stamp, 1):
        record_use(stamp)
        threading.Thread(target=prune, args=(cache,), name="feeder-pruner", daemon=True).start()


def prune(cache: Path, days: float | None = None) -> int:
    """Remove what is disposable and was not used for a month, and return the bytes freed.

    With `days`, remove all that was not used for that long, even if a checkpoint may need it.
    """
    is_forced, days = days is not None, UNUSED_DAYS if days is None else days
    freed = 0
    with suppress(OSError):
        corpora = sorted(cache.glob("corpus-v1-*"))
        for corpus in corpora:
            # A corpus that is being indexed is left for the next time.
            with suppress(OSError, NotImplementedError):
                before, is_unused = corpus.stat(), _is_unused(corpus, days)
                with FileLock(corpus / "lock", timeout=0):
                    unused = list(_unused_in_corpus(corpus, days, is_forced, is_unused))
                    freed += sum(map(_remove, unused))
                os.utime(corpus, ns=(before.st_atime_ns, before.st_mtime_ns))  # this was no use
        freed += sum(map(_remove, list(_unused_shard_results(cache, corpora, days))))
        for pattern in ("shards-v1/.*.tmp", "memory/*/.*.tmp", *_REFRESH_ROUNDS):
            freed += sum(_remove(path) for path in cache.glob(pattern) if _is_abandoned(path))
    return freed


def _unused_in_corpus(
    corpus: Path, days: float, is_forced: bool, is_corpus_unused: bool
) -> Iterator[Path]:
    snapshots = [each for each in corpus.iterdir() if DIGEST.fullmatch(each.name)]
    if is_forced and is_corpus_unused and all(_is_unused(each, days) for each in snapshots):
        yield from (each for each in corpus.iterdir() if each.name != "lock")
        return
    current = None
    with suppress(FileNotFoundError):
        current = (corpus / "current").read_text("latin-1")
    is_recorded = (corpus / _SERVING_IS_RECORDED).exists()
    for snapshot in snapshots:
        may_go = is_forced or (is_recorded and (snapshot / DISPOSABLE).exists())
        if may_go and snapshot.name != current and _is_unused(snapshot, days):
            yield snapshot
            continue
        for derived in (*snapshot.glob("tokens-*"), *snapshot.glob("lengths-*")):
            if (is_forced or (derived / DISPOSABLE).exists()) and _is_unused(derived, days):
                yield derived
    for pattern in ("download", ".*.tmp", "*/.*.tmp", "*/*/.*.tmp"):
        yield from filter(_is_abandoned, corpus.glob(pattern))


def _unused_shard_results(cache: Path, corpora: list[Path], days: float) -> Iterator[Path]:
    listed: set[str] = set()
    unknown_until = 0.0  # an index without a list may be made of any result that is older than it
    for corpus in corpora:
        try:
            listed.update((corpus / SHARD_LIST).read_text("latin-1").split())
        except FileNotFoundError:
            with suppress(FileNotFoundError):
                unknown_until = max(unknown_until, (corpus / "current").stat().st_mtime)
    for path in cache.glob("shards-v1/[0-9a-f]*"):
        with suppress(FileNotFoundError):
            is_known = path.name not in listed and path.stat().st_mtime > unknown_until
            if is_known and _is_unused(path, days):
                yield path


def _is_unused(path: Path, days: float) -> bool:
    with suppress(OSError):
        return time.time() - path.stat().st_mtime > days * _DAY
    return False


def _is_abandoned(path: Path) -> bool:
    return _is_unused(path, 1)


def _remove(path: Path) -> int:
    """Return the bytes freed."""
    with suppress(OSError):  # Windows cannot remove a file that is in use
        if path.is_dir():
            size = sum(each.stat().st_size for each in path.rglob("*") if each.is_file())
            shutil.rmtree(path)
        else:
            size = path.stat().st_size
            path.unlink()
        return size
    return 0


def record_mapped_files() -> None:
    """Renew the last use of all that this process has mapped, which it may have done weeks ago."""
    for folder in {path.parent for path in mapped_paths()}:
        record_use(folder)
        if DIGEST.fullmatch(folder.name):
            record_use(folder.parent)


@once
def _start_renewing() -> None:
    def renew() -> None:
        while True:
            time.sleep(_DAY / 4)
            record_mapped_files()
            for cache in list(_caches):
                with suppress(OSError):
                    prune_daily(cache)

    threading.Thread(target=renew, name="feeder-cache-use", daemon=True).start()
