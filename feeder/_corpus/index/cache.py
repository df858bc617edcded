"""Caches the snapshots of a corpus's index on disk, and decides when to build a new one.

    <cache>/<key of the settings>/current                  the newest snapshot's digest
    <cache>/<key of the settings>/<digest>/index-N.arrays
    <cache>/<key of the settings>/scan                     an id of the last scan of all files

One digest can be indexed again with other file times or line numbers. Each such revision has a
new N, since Windows cannot replace a file that another process has mapped.
"""

import hashlib
import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feeder._codecs import ffmpeg
from feeder._core.arrays import Arrays
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._core.parallel import Progress
from feeder._corpus import file_watcher
from feeder._corpus.detect import choose_format, unread_text_files
from feeder._corpus.file_scanner import UNPACKED, FileScanner
from feeder._corpus.formats.user import user_format
from feeder._corpus.index import build, column_checks, failed_reads
from feeder._corpus.index.array_reader import ArrayFiles
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.large_arrays import row_blocks
from feeder._corpus.index.listing import join_parts
from feeder._corpus.index.parts import pack_entries, path_hashes
from feeder._corpus.index.probing import probe_files
from feeder._corpus.index.pruning import DIGEST, SHARD_LIST
from feeder._corpus.index.shard_workers import run_locally
from feeder._corpus.index.shards import ShardRunner, result_names, shard_parts
from feeder._corpus.index.shared import SharedIndex
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import (
    DISPOSABLE,
    UnwritableError,
    load_arrays,
    locked,
    mark,
    record_use,
    save_arrays,
    write_atomically,
)
from feeder._io.listings import fresh_listings
from feeder._io.os_errors import raising_if_passing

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
_REVISION = f"index-{'[0-9]' * 8}.arrays"
# Beyond this, it is worth writing an unchanged index again, so that later scans skip those files.
_MAX_RECHECKED_FILES = 1000
_SCAN_FILE, _SCAN_IS_DONE = "scan", " done"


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
        if not verify or index.metadata.get("watches_all_files", False):
            return True
        # Ranks start together. A scan that began after this call did has checked the files for it.
        scan = _read(cache_folder / _SCAN_FILE)
        return scan.endswith(_SCAN_IS_DONE) and scan.removesuffix(_SCAN_IS_DONE) != earlier_scan

    earlier_scan = _read(cache_folder / _SCAN_FILE).removesuffix(_SCAN_IS_DONE)
    index = _open_current(cache_folder, settings)
    if index is None or not (is_exact(index) and is_fresh(index)):
        watcher = file_watcher.FileWatcher(cache)
        scanner = FileScanner(watcher, cache_folder, workers, progress)
        corpus = CorpusFiles(settings, watcher, scanner)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(cache_folder, f"index {settings.path}"))
            except UnwritableError:
                if index is None:  # otherwise the scan may find that nothing has to be written
                    raise
            index = _open_current(cache_folder, settings)
            # This looks up every watched file, so it is done once, and only if it can matter.
            fresh = index is not None and (bool(shared) or is_exact(index)) and is_fresh(index)
            if shared and not fresh:
                index = _download(shared, cache_folder, settings) or index
                if index is not None and (fresh := is_fresh(index)):
                    write_atomically(cache_folder / "current", index.digest.encode())
                elif not share:
                    log.warning(
                        "%s has no index of %s that matches its current files and these settings, "
                        "so this host indexes it. Run `feeder index` to store an index there.",
                        *(shared, settings.path),
                    )
            if index is None or not (fresh and is_exact(index)):
                run_shards = run_shards or partial(run_locally, workers)
                trusts_manifest = share or not verify
                if not trusts_manifest:
                    stack.enter_context(_recording_scan(cache_folder))
                index = _rebuild(
                    corpus, cache_folder, index, workers, progress, run_shards, trusts_manifest
                )
    if shared and share:
        _upload(shared, index)
    record_use(cache_folder)
    return index


def open_snapshot(settings: CorpusSettings, cache: Path, digest: str) -> CorpusIndex | None:
    """Returns the snapshot that has `digest`, if the cache or the shared index still has it."""
    cache_folder = _cache_folder(settings, cache)
    index = _open_digest(cache_folder, settings, digest)
    if index is not None or not settings.index:
        return index
    with locked(cache_folder, f"download an index of {settings.path}"):
        return _download(SharedIndex(settings, cache_folder.name), cache_folder, settings, digest)


def save_again_if_deleted(index: CorpusIndex) -> None:
    """Puts a snapshot that is being served back into the cache, since runs may still name it."""
    if not _revisions(index.folder):
        with suppress(UnwritableError), locked(index.folder.parent, "save an index again"):
            if not _revisions(index.folder):
                with _new_revision(index.folder) as path:
                    save_arrays(path, index.columns)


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


def _read(path: Path) -> str:
    with suppress(OSError), raising_if_passing(path):
        return path.read_text("latin-1")
    return ""


@contextmanager
def _recording_scan(cache_folder: Path) -> Iterator[None]:
    def record(text: str) -> None:
        with suppress(OSError):
            (cache_folder / _SCAN_FILE).write_text(text, "latin-1")

    record(scan := secrets.token_hex(8))
    yield
    record(scan + _SCAN_IS_DONE)


def _open_current(cache_folder: Path, settings: CorpusSettings) -> CorpusIndex | None:
    return _open_digest(cache_folder, settings, _read(cache_folder / "current"))


def _open_digest(cache_folder: Path, settings: CorpusSettings, digest: str) -> CorpusIndex | None:
    if not DIGEST.fullmatch(digest):
        return None
    folder = cache_folder / digest
    tried = None
    # Another process may replace the newest revision between listing and opening it.
    while (revisions := _revisions(folder)) and revisions[-1] != tried:
        tried = revisions[-1]
        if arrays := load_arrays(tried):
            return CorpusIndex(arrays, folder, settings)
    return None


def _revisions(folder: Path) -> list[Path]:
    with suppress(OSError), raising_if_passing(folder):  # `glob` would hide a passing error
        return sorted(each for each in folder.iterdir() if each.match(_REVISION))
    return []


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
        log.warning("The index in %s is damaged. Run `feeder index` to store it again.", shared)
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
        and not _may_lack_healthy_clips(index)
        and file_watcher.is_unchanged(index.metadata["stamps"])
    )


def _may_lack_healthy_clips(index: CorpusIndex) -> bool:
    """Whether a read has failed for a cause that the watched files would not show to be over."""
    problems = _array_problems(index.metadata)
    if failed_reads.first_passing_failure(index.columns, problems):
        return True
    refusals = failed_reads.count_refusals(index.columns, problems)
    return refusals > 0 and refusals > file_watcher.count_refused(index.metadata["stamps"])


def _array_problems(metadata: dict[str, Any]) -> list[str]:
    return [f"{file}: {cause}" for file, _, cause in metadata.get("array_problems", ())]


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
    shards = list(chosen.shards(corpus)) if chosen.shards else []
    if chosen.shards:
        parts = shard_parts(shards, corpus, run_shards, progress)
    else:
        parts = pack_entries(chosen.read(corpus), corpus)
    listing = join_parts(parts, corpus, cache_folder)
    probes = probe_files(listing, corpus.watcher, earlier, workers, progress, trusts_manifest)
    column_checks.settle_spans_and_channels(listing, probes, corpus.settings)
    if corpus.metadata.has_bare_names and chosen.has_manifest and not corpus.settings.speaker:
        column_checks.take_speakers_from_folders(listing, probes)
    if chosen.has_manifest and not corpus.settings.columns:
        column_checks.clear_length_columns(listing, probes, corpus.settings.speaker)
    arrays, metadata = build.build_index_arrays(listing, probes, corpus.settings)
    if failure := failed_reads.first_passing_failure(arrays, _array_problems(metadata)):
        raise StorageUnavailableError(f"A read has failed, so no index was saved. {failure}")
    digest = metadata["digest"]
    has_only_audio = not (chosen.has_manifest or len(listing.texts.data) or metadata["arrays"])
    may_lack_text = has_only_audio and corpus.path.is_dir() and not corpus.settings.has_user_reader
    metadata |= {
        "format": chosen.name,
        "manifest": str(corpus.manifest) if chosen.has_manifest else None,
        "passed_over": unread_text_files(corpus, _MAX_UNREAD_FILES) if may_lack_text else [],
        "columns": msgspec.to_builtins(corpus.metadata.columns),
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

    same = earlier if earlier and _has_same_content(earlier, arrays) else None
    if same and probes.rechecked <= _MAX_RECHECKED_FILES and _is_watched(same, corpus):
        return same  # other processes have its file mapped

    folder = cache_folder / digest
    try:
        with suppress(OSError):
            folder.mkdir()
            mark(folder / DISPOSABLE)  # a snapshot that is new, until a daemon serves it
        with _new_revision(folder) as path:
            index = CorpusIndex(save_arrays(path, arrays), folder, corpus.settings)
            write_atomically(cache_folder / "current", digest.encode())
        write_atomically(cache_folder / SHARD_LIST, " ".join(result_names(shards, corpus)).encode())
    except UnwritableError as error:
        if same is None:
            raise
        log.warning(
            "%s Until this is fixed, each start scans %s again.", error, corpus.settings.path
        )
        return same
    if corpus.settings.optional:
        _prune_snapshots(
            [file for each in cache_folder.iterdir() for file in _revisions(each)[-1:]]
        )
    return index


def _has_same_content(index: CorpusIndex, arrays: Arrays) -> bool:
    """Whether a new scan has found what `index` holds. Only the watched paths may differ."""

    def timeless(metadata: dict[str, Any]) -> dict[str, Any]:
        return metadata | {"settled": 0, "stamps": None}

    return (
        timeless(index.metadata) == timeless(json.loads(arrays["notes"].tobytes()))
        and index.columns.keys() == arrays.keys()
        and all(_are_equal(index.columns[n], arrays[n]) for n in arrays if n != "notes")
    )


def _is_watched(index: CorpusIndex, corpus: CorpusFiles) -> bool:
    """Whether `index` watches the paths that the scan of `corpus` has read, as they are now."""
    stamps = index.metadata["stamps"]
    return stamps.keys() == corpus.watcher.stamps.keys() and file_watcher.is_unchanged(stamps)


def _are_equal(one: NDArray[Any], other: NDArray[Any]) -> bool:
    blocks = row_blocks(len(one))
    return one.shape == other.shape and all(np.array_equal(one[b], other[b]) for b in blocks)


def _prune_snapshots(revisions: list[Path]) -> None:
    """Removes old snapshots of a corpus whose files the trainer replaces in every epoch.

    `revisions` holds each snapshot's file. A snapshot that can still be served is never removed.
    """
    with suppress(OSError, StorageUnavailableError):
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
