"""Caches the snapshots of a corpus's index on disk, and decides when to build a new one.

    <cache>/<key of the settings>/current                  the newest snapshot's digest
    <cache>/<key of the settings>/<digest>/index-N.arrays

One digest can be indexed again with other file times or line numbers. Each such revision has a
new N, since Windows cannot replace a file that another process has mapped.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from feeder._codecs import ffmpeg
from feeder._core.arrays import Arrays
from feeder._core.parallel import Progress
from feeder._corpus import file_watcher
from feeder._corpus.detect import choose_format, unread_text_files
from feeder._corpus.file_scanner import FileScanner
from feeder._corpus.formats.user import user_format
from feeder._corpus.index import build
from feeder._corpus.index.array_reader import ArrayFiles
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.listing import join_parts
from feeder._corpus.index.parts import pack_entries
from feeder._corpus.index.probing import clear_length_columns, probe_files
from feeder._corpus.index.shard_workers import run_locally
from feeder._corpus.index.shards import ShardRunner, shard_parts
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import load_arrays, locked, save_arrays, write_atomically
from feeder._io.listings import fresh_listings

VERSION = 1
"""Raise this when the arrays change, or when a reader gives other entries for the same files.

Saved runs name their snapshots, so `open_snapshot` must then still find and read the older ones.
"""

MIN_SNAPSHOTS = 8
"""How many of the newest snapshots are never pruned.

Ranks may lag, and a run may resume from a recent checkpoint only to call `refresh()`.
"""

_MAX_UNREAD_FILES = 5
_SAMPLE_FILES = 64


@fresh_listings()
def open_index(
    settings: CorpusSettings,
    cache: Path,
    *,
    workers: int,
    progress: Progress | None = None,
    verify: bool = False,
    run_shards: ShardRunner | None = None,
) -> CorpusIndex:
    """Returns the corpus's current index, and builds it first if the corpus has changed.

    Changes are detected from manifests and folders, or with `verify` from every file. While files
    are scanned, `progress` is called in this thread with (done, total). `run_shards` indexes
    shards elsewhere than on this host.
    """
    cache_folder = _cache_folder(settings, cache)
    reader_version = user_format(settings).version if settings.has_user_reader else None
    index = None if verify else _open_current(cache_folder, settings)
    if index and _is_fresh(index, reader_version):
        return index
    watcher = file_watcher.FileWatcher(cache)
    corpus = CorpusFiles(settings, watcher, FileScanner(watcher, cache_folder, workers, progress))
    with locked(cache_folder):
        index = _open_current(cache_folder, settings)
        if not verify and index and _is_fresh(index, reader_version):
            return index
        run_shards = run_shards or partial(run_locally, workers)
        return _rebuild(corpus, cache_folder, index, workers, progress, run_shards)


def open_snapshot(settings: CorpusSettings, cache: Path, digest: str) -> CorpusIndex | None:
    """Returns the snapshot of this corpus that has `digest`, if it is still in the cache."""
    return _open_digest(_cache_folder(settings, cache), settings, digest)


@fresh_listings()
def with_explicit_format(settings: CorpusSettings, cache: Path) -> CorpusSettings:
    """Fills in the detected format and manifest, so that files added later cannot change them."""
    corpus = CorpusFiles(settings, file_watcher.FileWatcher(cache))
    chosen = choose_format(corpus)
    path = (
        str(corpus.require_manifest())
        if chosen.has_manifest and not corpus.pattern
        else settings.path
    )
    return msgspec.structs.replace(settings, path=path, format=chosen.name)


def _cache_folder(settings: CorpusSettings, cache: Path) -> Path:
    fields = {name: getattr(settings, name) for name in CorpusSettings.__struct_fields__}
    # Unset values are left out, so that adding a setting to Feeder keeps the old snapshots.
    key = json.dumps({name: value for name, value in fields.items() if value}, sort_keys=True)
    return cache / f"corpus-v{VERSION}-{hashlib.blake2b(key.encode(), digest_size=8).hexdigest()}"


def _open_current(cache_folder: Path, settings: CorpusSettings) -> CorpusIndex | None:
    try:
        return _open_digest(cache_folder, settings, (cache_folder / "current").read_text("latin-1"))
    except OSError:
        return None


def _open_digest(cache_folder: Path, settings: CorpusSettings, digest: str) -> CorpusIndex | None:
    folder = next((child for child in cache_folder.glob("*") if child.name == digest), None)
    if folder is None:
        return None
    tried = None
    # Another process may replace the newest revision between listing and opening it.
    while (revisions := _revisions(folder)) and revisions[-1] != tried:
        tried = revisions[-1]
        if arrays := load_arrays(tried):
            return CorpusIndex(arrays, folder, settings)
    return None


def _revisions(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"index-{'[0-9]' * 8}.arrays"))


def _is_fresh(index: CorpusIndex, reader_version: str | None) -> bool:
    return (
        index.metadata.get("reader_version") == reader_version
        and index.metadata["codecs"] == ffmpeg.is_installed()
        and file_watcher.is_unchanged(index.metadata["stamps"])
    )


def _rebuild(
    corpus: CorpusFiles,
    cache_folder: Path,
    earlier: CorpusIndex | None,
    workers: int,
    progress: Progress | None,
    run_shards: ShardRunner,
) -> CorpusIndex:
    chosen = choose_format(corpus)
    if chosen.shards:
        parts = shard_parts(list(chosen.shards(corpus)), corpus, run_shards, progress)
    else:
        parts = pack_entries(chosen.read(corpus), corpus)
    listing = join_parts(parts, corpus, cache_folder)
    probes = probe_files(listing, corpus.watcher, earlier, workers, progress)
    if chosen.has_manifest and not corpus.settings.columns:
        clear_length_columns(listing, probes, corpus.settings.speaker)
    arrays, metadata = build.build_index_arrays(listing, probes, corpus.settings)
    digest = metadata["digest"]
    has_only_audio = not (chosen.has_manifest or len(listing.texts.data) or metadata["arrays"])
    may_lack_text = has_only_audio and corpus.path.is_dir() and not corpus.settings.has_user_reader
    metadata |= {
        "format": chosen.name,
        "manifest": str(corpus.manifest) if chosen.has_manifest else None,
        "passed_over": unread_text_files(corpus, _MAX_UNREAD_FILES) if may_lack_text else [],
        "recipe": corpus.metadata.recipe or chosen.recipe,
        "codecs": ffmpeg.is_installed(),
        "settled": corpus.watcher.settled_ns,
        "stamps": corpus.watcher.stamps,
    }
    if chosen.version is not None:
        metadata["reader_version"] = chosen.version
    arrays["notes"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)

    folder = cache_folder / digest
    outdated = _revisions(folder)
    number = int(outdated[-1].stem.removeprefix("index-")) + 1 if outdated else 0
    index = CorpusIndex(
        save_arrays(folder / f"index-{number:08}.arrays", arrays), folder, corpus.settings
    )
    write_atomically(cache_folder / "current", digest.encode())
    for path in outdated:
        with suppress(OSError):
            path.unlink()
    if corpus.settings.optional:
        _prune_snapshots(
            [file for each in cache_folder.iterdir() for file in _revisions(each)[-1:]]
        )
    return index


def _prune_snapshots(revisions: list[Path]) -> None:
    """Removes old snapshots of a corpus whose files the trainer replaces in every epoch.

    `revisions` holds each snapshot's file. A snapshot that can still be served is never removed.
    """
    with suppress(OSError):
        newest_first = sorted(revisions, key=lambda file: -file.stat().st_mtime_ns)
        # Still older ones were checked by earlier calls, and a growing corpus has many of them.
        for file in newest_first[MIN_SNAPSHOTS : 2 * MIN_SNAPSHOTS]:
            arrays = load_arrays(file)
            is_outdated = arrays and _is_mostly_replaced(arrays)
            del arrays  # Windows cannot remove a mapped file
            if is_outdated:
                shutil.rmtree(file.parent, ignore_errors=True)


def _is_mostly_replaced(arrays: Arrays) -> bool:
    if "array_files.stamps" not in arrays:
        return False
    files, count = ArrayFiles(arrays), len(arrays["array_files.stamps"])
    sample = range(0, count, 1 + count // _SAMPLE_FILES)
    return 2 * sum(map(files.is_replaced, sample)) > len(sample)
