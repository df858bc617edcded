"""Keeps snapshots on disk, and decides when a corpus needs a new one.

    <cache>/<key of the settings>/current                  the newest snapshot's digest
    <cache>/<key of the settings>/<digest>/index-N.arrays

One digest can be indexed again with other file times or line numbers. Each such revision has a
new N, since Windows cannot replace a file that another process has mapped.
"""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from feeder._codecs import ffmpeg
from feeder._core.arrays import Arrays
from feeder._core.parallel import Progress
from feeder._corpus import file_watcher
from feeder._corpus.detect import choose_format, unread_text_files
from feeder._corpus.file_scanner import FileScanner
from feeder._corpus.index import build
from feeder._corpus.index.array_reader import ArrayFiles
from feeder._corpus.index.index import CorpusIndex
from feeder._corpus.index.listing import gather
from feeder._corpus.index.probing import forget_lengths, probe_files
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.settings import CorpusSettings
from feeder._io.cache_files import load_arrays, locked, save_arrays, write_atomically

VERSION = 1
"""Raise this when the arrays change, or a reader makes something else of the same files.

Saved runs name their snapshots, so `open_snapshot` must then still find and read the older ones.
"""

_MAX_PASSED_OVER = 5


def open_index(
    settings: CorpusSettings,
    cache: Path,
    *,
    workers: int,
    progress: Progress | None = None,
    verify: bool = False,
) -> CorpusIndex:
    """The corpus as it is now, judged by its manifests and folders; with `verify`, by every file.

    While files are examined, `progress` is called in this thread with (done, total).
    """
    home = _home(settings, cache)
    if not verify and (index := _current(home, settings)) and _is_fresh(index):
        return index
    watcher = file_watcher.FileWatcher(cache)
    source = CorpusFiles(settings, watcher, FileScanner(watcher, home, workers, progress))
    with locked(home):
        index = _current(home, settings)
        if not verify and index and _is_fresh(index):
            return index
        return _renew(source, home, index, workers, progress)


def open_snapshot(settings: CorpusSettings, cache: Path, digest: str) -> CorpusIndex | None:
    """The snapshot of this corpus that has `digest`, if it is still kept."""
    return _snapshot(_home(settings, cache), settings, digest)


def pinned(settings: CorpusSettings, cache: Path) -> CorpusSettings:
    """With the format and the manifest spelt out, so that no file added later can change them."""
    source = CorpusFiles(settings, file_watcher.FileWatcher(cache))
    chosen = choose_format(source)
    path = str(source.require_manifest()) if chosen.has_manifest else settings.path
    return msgspec.structs.replace(settings, path=path, format=chosen.name)


def _home(settings: CorpusSettings, cache: Path) -> Path:
    fields = {name: getattr(settings, name) for name in CorpusSettings.__struct_fields__}
    # Leaving out what is unset lets a new setting come without losing the old snapshots.
    key = json.dumps({name: value for name, value in fields.items() if value}, sort_keys=True)
    return cache / f"corpus-v{VERSION}-{hashlib.blake2b(key.encode(), digest_size=8).hexdigest()}"


def _current(home: Path, settings: CorpusSettings) -> CorpusIndex | None:
    try:
        return _snapshot(home, settings, (home / "current").read_text("latin-1"))
    except OSError:
        return None


def _snapshot(home: Path, settings: CorpusSettings, digest: str) -> CorpusIndex | None:
    folder = next((child for child in home.glob("*") if child.name == digest), None)
    if folder is None:
        return None
    tried = None
    # A newer revision may take the place of the one listed before that is opened.
    while (revisions := _revisions(folder)) and revisions[-1] != tried:
        tried = revisions[-1]
        if arrays := load_arrays(tried):
            return CorpusIndex(arrays, folder, settings)
    return None


def _revisions(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"index-{'[0-9]' * 8}.arrays"))


def _is_fresh(index: CorpusIndex) -> bool:
    return index.metadata["codecs"] == ffmpeg.is_installed() and file_watcher.unchanged(
        index.metadata["stamps"]
    )


def _renew(
    source: CorpusFiles,
    home: Path,
    earlier: CorpusIndex | None,
    workers: int,
    progress: Progress | None,
) -> CorpusIndex:
    chosen = choose_format(source)
    listing = gather(chosen.read(source), source)
    probes = probe_files(listing, source.watcher, earlier, workers, progress)
    if chosen.has_manifest and not source.settings.columns:
        forget_lengths(listing, probes, source.settings.speaker)
    arrays, notes = build.build(listing, probes, source.settings)
    digest = notes["digest"]
    is_bare = not (chosen.has_manifest or len(listing.texts.data) or notes["arrays"])
    seeks_text = is_bare and source.path.is_dir()
    notes |= {
        "format": chosen.name,
        "manifest": str(source.manifest) if chosen.has_manifest else None,
        "passed_over": unread_text_files(source, _MAX_PASSED_OVER) if seeks_text else [],
        "recipe": source.metadata.recipe or chosen.recipe,
        "codecs": ffmpeg.is_installed(),
        "settled": source.watcher.settled,
        "stamps": source.watcher.stamps,
    }
    arrays["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)

    folder = home / digest
    outdated = _revisions(folder)
    number = int(outdated[-1].stem.removeprefix("index-")) + 1 if outdated else 0
    index = CorpusIndex(
        save_arrays(folder / f"index-{number:08}.arrays", arrays), folder, source.settings
    )
    write_atomically(home / "current", digest.encode())
    for path in outdated:
        with suppress(OSError):
            path.unlink()
    if source.settings.optional:
        prune([file for each in home.iterdir() for file in _revisions(each)[-1:]])
    return index


# MERGED: Removes the snapshots of a corpus whose files a trainer replaces in every epoch.


KEPT_SNAPSHOTS = 8
"""Ranks may lag, and a run may resume from a recent checkpoint only to call `refresh()`."""
_SAMPLE_FILES = 64


def prune(revisions: list[Path]) -> None:
    """`revisions` holds each snapshot's file. One that can still be served stays at any age."""
    with suppress(OSError):
        newest_first = sorted(revisions, key=lambda file: -file.stat().st_mtime_ns)
        # Older ones have been looked at before, and a corpus that only grows has many.
        for file in newest_first[KEPT_SNAPSHOTS : 2 * KEPT_SNAPSHOTS]:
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
