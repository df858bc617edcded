"""What a guess at a folder's format would pass over: other lists, most of its audio, sidecars."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from feeder._corpus.entry import Entry
from feeder._corpus.formats import manifests
from feeder._corpus.formats.folder import with_sidecars
from feeder._corpus.formats.guessing import is_prose
from feeder._corpus.formats.schema import role_of
from feeder._corpus.formats.source import Format, Source
from feeder._corpus.formats.tree import Folder, clip_name, folded, walk
from feeder._corpus.watch import Watch
from feeder._errors import DataError, FeederError

_SAMPLE_ENTRIES = 100
_OR_FOLDER = (
    'Let the corpus\'s `path` name it, or set format = "folder" to take the audio without it.'
)


def find_transcripts(source: Source, detect: Callable[[Source], Format]) -> Path | None:
    """In a folder without sidecars, the file that proves on trial to hold its clips' texts."""
    top = next(source.folders())
    files = manifests.text_files(top)
    if not files or _any_sidecar(source):
        return None
    clips = _clips(source)

    def holds_texts(file: Path) -> bool:
        trial = Source(msgspec.structs.replace(source.settings, path=str(file)), source.watch)
        try:
            entries = list(islice(_entries(trial, detect(trial)), _SAMPLE_ENTRIES))
        except FeederError:
            return False
        texts = [entry.text for entry in entries if entry.text and _clip(entry) in clips]
        is_named = "text" in map(role_of, re.findall(r"\w+", trial.opening[:200]))
        return 2 * len(texts) > len(entries) and (is_named or is_prose(texts))

    return manifests.the_only(list(filter(holds_texts, files)), top)


def refuse_deeper_manifests(source: Source) -> None:
    for folder in source.folders():
        if found := manifests.candidates(folder, source.settings.encoding):
            raise DataError(f"{source.path} has a manifest further down: {found[0]}. {_OR_FOLDER}")


def refuse_stray_list(source: Source, format: Format) -> None:
    """A list of bad files, say, must not take the place of the folder that it lies in."""
    manifest = source.require_manifest()
    sample = list(islice(_entries(source, format), _SAMPLE_ENTRIES))
    if not sample:
        return
    has_text = any(entry.text for entry in sample)
    if not has_text and (sidecar := _any_sidecar(source)):
        raise DataError(
            f"{manifest} lists clips without text, though the folder has transcripts such as "
            f"{sidecar}. {_OR_FOLDER}"
        )
    if manifest.name.lower() not in manifests.USUAL_NAMES:
        unlisted = _clips(source)
        total = len(unlisted)
        for entry in _entries(source, format):
            unlisted.discard(_clip(entry))
            if 2 * len(unlisted) <= total:
                return
        raise DataError(
            f"{manifest} lists only {total - len(unlisted):,} of the {total:,} clips in "
            f"{source.path}. {_OR_FOLDER}"
        )


def unread_text_files(source: Source, most: int) -> list[str]:
    files = (file for folder in source.folders() for file in manifests.text_files(folder))
    return list(map(str, islice(files, most)))


def _entries(source: Source, format: Format) -> Iterator[Entry]:
    return (entry for entry in format.read(source) if isinstance(entry, Entry))


def _glance(source: Source) -> Iterator[Folder]:
    """Unwatched, or a change in any folder beside a manifest would renew its index."""
    return walk(source.path, Watch(source.watch.cache))


def _any_sidecar(source: Source) -> Path | None:
    found = (path for _, paths in with_sidecars(list(_glance(source))) for path in paths)
    return next(filter(None, found), None)


def _clips(source: Source) -> set[str]:
    """By stem, so that copies in other rates and formats count once."""
    return {folded(clip) for folder in _glance(source) for clip in folder.clips}


def _clip(entry: Entry) -> str:
    return clip_name(entry.audio.replace("\\", "/").rpartition("/")[2])
