"""Keeps snapshots on disk, and decides when a corpus needs a new one.

    <cache>/<key of the settings>/current                  the newest snapshot's digest
    <cache>/<key of the settings>/<digest>/index-N.arrays

One digest can be indexed again with other file times or line numbers. Each such revision has a
new N, since Windows cannot replace a file that another process has mapped.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from feeder._corpus import building, watch
from feeder._corpus.audio import ffmpeg
from feeder._corpus.examining import Examiner
from feeder._corpus.formats import Source, choose_format
from feeder._corpus.formats.detection import unread_text_files
from feeder._corpus.index import Index
from feeder._corpus.length_columns import forget_lengths
from feeder._corpus.listing import gather
from feeder._corpus.parallel import Progress
from feeder._corpus.probing import probe_files
from feeder._corpus.pruning import prune
from feeder._corpus.settings import CorpusSettings
from feeder._corpus.storage import load_arrays, locked, save_arrays, write_atomically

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
) -> Index:
    """The corpus as it is now, judged by its manifests and folders; with `verify`, by every file.

    While files are examined, `progress` is called in this thread with (done, total).
    """
    home = _home(settings, cache)
    if not verify and (index := _current(home, settings)) and _is_fresh(index):
        return index
    watcher = watch.Watch(cache)
    source = Source(settings, watcher, Examiner(watcher, home, workers, progress))
    with locked(home):
        index = _current(home, settings)
        if not verify and index and _is_fresh(index):
            return index
        return _renew(source, home, index, workers, progress)


def open_snapshot(settings: CorpusSettings, cache: Path, digest: str) -> Index | None:
    """The snapshot of this corpus that has `digest`, if it is still kept."""
    return _snapshot(_home(settings, cache), settings, digest)


def pinned(settings: CorpusSettings, cache: Path) -> CorpusSettings:
    """With the format and the manifest spelt out, so that no file added later can change them."""
    source = Source(settings, watch.Watch(cache))
    chosen = choose_format(source)
    path = str(source.require_manifest()) if chosen.has_manifest else settings.path
    return msgspec.structs.replace(settings, path=path, format=chosen.name)


def _home(settings: CorpusSettings, cache: Path) -> Path:
    fields = {name: getattr(settings, name) for name in CorpusSettings.__struct_fields__}
    # Leaving out what is unset lets a new setting come without losing the old snapshots.
    key = json.dumps({name: value for name, value in fields.items() if value}, sort_keys=True)
    return cache / f"corpus-v{VERSION}-{hashlib.blake2b(key.encode(), digest_size=8).hexdigest()}"


def _current(home: Path, settings: CorpusSettings) -> Index | None:
    try:
        return _snapshot(home, settings, (home / "current").read_text("latin-1"))
    except OSError:
        return None


def _snapshot(home: Path, settings: CorpusSettings, digest: str) -> Index | None:
    folder = next((child for child in home.glob("*") if child.name == digest), None)
    if folder is None:
        return None
    tried = None
    # A newer revision may take the place of the one listed before that is opened.
    while (revisions := _revisions(folder)) and revisions[-1] != tried:
        tried = revisions[-1]
        if arrays := load_arrays(tried):
            return Index(arrays, folder, settings)
    return None


def _revisions(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"index-{'[0-9]' * 8}.arrays"))


def _is_fresh(index: Index) -> bool:
    return index.notes["codecs"] == ffmpeg.is_installed() and watch.unchanged(index.notes["stamps"])


def _renew(
    source: Source, home: Path, earlier: Index | None, workers: int, progress: Progress | None
) -> Index:
    chosen = choose_format(source)
    listing = gather(chosen.read(source), source)
    probes = probe_files(listing, source.watch, earlier, workers, progress)
    if chosen.has_manifest and not source.settings.columns:
        forget_lengths(listing, probes, source.settings.speaker)
    arrays, notes = building.build(listing, probes, source.settings)
    digest = notes["digest"]
    is_bare = not (chosen.has_manifest or len(listing.texts.data) or notes["arrays"])
    seeks_text = is_bare and source.path.is_dir()
    notes |= {
        "format": chosen.name,
        "manifest": str(source.manifest) if chosen.has_manifest else None,
        "passed_over": unread_text_files(source, _MAX_PASSED_OVER) if seeks_text else [],
        "recipe": source.facts.recipe or chosen.recipe,
        "codecs": ffmpeg.is_installed(),
        "settled": source.watch.settled,
        "stamps": source.watch.stamps,
    }
    arrays["notes"] = np.frombuffer(json.dumps(notes).encode(), np.uint8)

    folder = home / digest
    outdated = _revisions(folder)
    number = int(outdated[-1].stem.removeprefix("index-")) + 1 if outdated else 0
    index = Index(
        save_arrays(folder / f"index-{number:08}.arrays", arrays), folder, source.settings
    )
    write_atomically(home / "current", digest.encode())
    for path in outdated:
        with suppress(OSError):
            path.unlink()
    if source.settings.optional:
        prune([file for each in home.iterdir() for file in _revisions(each)[-1:]])
    return index
