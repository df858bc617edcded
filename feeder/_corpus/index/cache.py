"""Caches the snapshots of a corpus's index on disk, and decides when to build a new one.

    <cache>/<key of the settings>/current                  the newest snapshot's digest
    <cache>/<key of the settings>/<digest>/index-N.arrays

One digest can be indexed again with other file times or line numbers. Each such revision has a
new N, since Windows cannot replace a file that another process has mapped.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from feeder._codecs import ffmpeg
from feeder._core.arrays import Arrays
from feeder._core.errors import DataError
from feeder._core.parallel import Progress
from feeder._corpus import file_watcher
from feeder._corpus.detect import choose_format, unread_text_files
from feeder._corpus.file_scanner import UNPACKED, FileScanner
from feeder._corpus.formats.user import user_format
from feeder._corpus.index import build
from feeder._corpus.index.array_reader import ArrayFiles
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.large_arrays import row_blocks
from feeder._corpus.index.listing import join_parts
from feeder._corpus.index.parts import pack_entries, path_hashes
from feeder._corpus.index.probing import clear_length_columns, probe_files
from feeder._corpus.index.shard_workers import run_locally
from feeder._corpus.index.shards import ShardRunner, shard_parts
from feeder._corpus.index.shared import SharedIndex
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import load_arrays, locked, save_arrays, write_atomically
from feeder._io.listings import fresh_listings

log = logging.getLogger("feeder")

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
    share: bool = False,
) -> CorpusIndex:
    """Returns the corpus's current index, and builds it first if the corpus has changed.

    Changes are detected from manifests and folders, or with `verify` from every file. While files
    are scanned, `progress` is called in this thread with (done, total). `run_shards` indexes
    shards elsewhere than on this host. `share` stores the result where `settings.index` says.

    Files in a store may take their lengths from the manifest. `verify` probes them too, but not
    with `share`: that is `feeder index`, whose purpose is to index a large corpus quickly.
    """
    cache_folder = _cache_folder(settings, cache)
    shared = SharedIndex(settings, cache_folder.name) if settings.index else None
    if shared and share:
        shared.prepare_upload()
    reader_version = user_format(settings).version if settings.has_user_reader else None

    def is_fresh(index: CorpusIndex) -> bool:
        return _is_fresh(index, reader_version)

    def is_exact(index: CorpusIndex) -> bool:
        """Whether `is_fresh` looks at all the files that this call has to check."""
        return not verify or index.metadata.get("watches_all_files", False)

    index = _open_current(cache_folder, settings)
    if index is None or not (is_exact(index) and is_fresh(index)):
        watcher = file_watcher.FileWatcher(cache)
        scanner = FileScanner(watcher, cache_folder, workers, progress)
        corpus = CorpusFiles(settings, watcher, scanner)
        with locked(cache_folder):
            index = _open_current(cache_folder, settings)
            # This looks up every watched file, so it is done once, and only if it can matter.
            fresh = index is not None and (bool(shared) or is_exact(index)) and is_fresh(index)
            if shared and not fresh:
                index = _download(shared, cache_folder, settings) or index
                if index is not None and (fresh := is_fresh(index)):
                    write_atomically(cache_folder / "current", index.digest.encode())
                elif not share:
                    log.warning(
                        "%s has no index of %s as it is now, with these settings, so this host "
                        "indexes it. `feeder index` stores an index there.",
                        *(shared, settings.path),
                    )
            if index is None or not (fresh and is_exact(index)):
                run_shards = run_shards or partial(run_locally, workers)
                trusts_manifest = share or not verify
                index = _rebuild(
                    corpus, cache_folder, index, workers, progress, run_shards, trusts_manifest
                )
    if shared and share:
        _upload(shared, index)
    return index


def open_snapshot(settings: CorpusSettings, cache: Path, digest: str) -> CorpusIndex | None:
    """Returns the snapshot that has `digest`, if the cache or the shared index still has it."""
    cache_folder = _cache_folder(settings, cache)
    index = _open_digest(cache_folder, settings, digest)
    if index is not None or not settings.index:
        return index
    with locked(cache_folder):
        return _download(SharedIndex(settings, cache_folder.name), cache_folder, settings, digest)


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
    del fields["index"]  # where a snapshot is stored does not change it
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


@contextmanager
def _new_revision(folder: Path) -> Iterator[Path]:
    """Gives the path of a snapshot's next revision. Once that exists, the others are removed."""
    outdated = _revisions(folder)
    number = int(outdated[-1].stem.removeprefix("index-")) + 1 if outdated else 0
    yield folder / f"index-{number:08}.arrays"
    for path in outdated:
        with suppress(OSError):
            path.unlink()


def _download(
    shared: SharedIndex, cache_folder: Path, settings: CorpusSettings, digest: str | None = None
) -> CorpusIndex | None:
    """Copies a snapshot, by default the newest, into the cache. The caller holds the lock."""
    copy = cache_folder / "download"
    if not (digest := digest or shared.current_digest()) or not shared.download(digest, copy):
        return None
    if load_arrays(copy) is None:
        copy.unlink()
        log.warning("The index in %s is damaged. `feeder index` stores it again.", shared)
        return None
    with _new_revision(cache_folder / digest) as path:
        path.parent.mkdir(exist_ok=True)
        copy.replace(path)
    return _open_digest(cache_folder, settings, digest)


def _upload(shared: SharedIndex, index: CorpusIndex) -> None:
    if (index.folder.parent / UNPACKED).exists():
        raise DataError(
            "Its files are compressed as a whole, so the index points to unpacked copies in this "
            "host's cache, and other hosts cannot use it. Remove the corpus's `index`."
        )
    shared.upload(index.digest, _revisions(index.folder)[-1])


def _is_fresh(index: CorpusIndex, reader_version: str | None) -> bool:
    # A snapshot of tars without this key may be a Shar or NeMo set that was read without its texts.
    is_misread = index.format == "webdataset" and "watches_all_files" not in index.metadata
    return (
        not is_misread
        and not build.is_outdated(index.metadata)
        and index.metadata.get("reader_version") == reader_version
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
    trusts_manifest: bool,
) -> CorpusIndex:
    chosen = choose_format(corpus)
    if chosen.shards:
        parts = shard_parts(list(chosen.shards(corpus)), corpus, run_shards, progress)
    else:
        parts = pack_entries(chosen.read(corpus), corpus)
    listing = join_parts(parts, corpus, cache_folder)
    probes = probe_files(listing, corpus.watcher, earlier, workers, progress, trusts_manifest)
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
    if chosen.shards:
        watched = path_hashes(corpus.watcher.stamps)[:, 0]
        blocks = (listing.path_hashes[rows, 0] for rows in row_blocks(len(listing)))
        metadata["watches_all_files"] = all(np.isin(each, watched).all() for each in blocks)
    if chosen.version is not None:
        metadata["reader_version"] = chosen.version
    arrays["notes"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)

    folder = cache_folder / digest
    with _new_revision(folder) as path:
        index = CorpusIndex(save_arrays(path, arrays), folder, corpus.settings)
        write_atomically(cache_folder / "current", digest.encode())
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
