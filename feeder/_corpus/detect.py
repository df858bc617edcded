"""What a guess at a folder's format would pass over: other lists, most of its audio, sidecars."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from feeder._core.errors import DataError, FeederError, SettingsError
from feeder._corpus.entry import ClipEntry
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.formats import (
    FORMATS,
    PREPARED_FORMATS,
    folder,
    kaldi,
    webdataset,
)
from feeder._corpus.formats.folder import with_sidecars
from feeder._corpus.formats.trainers import (
    sovits,
)
from feeder._corpus.parsing import manifests
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import Folder, clip_name, folded, walk
from feeder._corpus.parsing.guess_columns import is_prose
from feeder._corpus.parsing.schema import role_of

_SAMPLE_ENTRIES = 100
_OR_FOLDER = (
    'Let the corpus\'s `path` name it, or set format = "folder" to take the audio without it.'
)


def find_transcripts(
    source: CorpusFiles, detect: Callable[[CorpusFiles], CorpusFormat]
) -> Path | None:
    """In a folder without sidecars, the file that proves on trial to hold its clips' texts."""
    top = next(source.folders())
    files = manifests.text_files(top)
    if not files or _any_sidecar(source):
        return None
    clips = _clips(source)

    def holds_texts(file: Path) -> bool:
        trial = CorpusFiles(
            msgspec.structs.replace(source.settings, path=str(file)), source.watcher
        )
        try:
            entries = list(islice(_entries(trial, detect(trial)), _SAMPLE_ENTRIES))
        except FeederError:
            return False
        texts = [entry.text for entry in entries if entry.text and _clip(entry) in clips]
        is_named = "text" in map(role_of, re.findall(r"\w+", trial.opening[:200]))
        return 2 * len(texts) > len(entries) and (is_named or is_prose(texts))

    return manifests.the_only(list(filter(holds_texts, files)), top)


def refuse_deeper_manifests(source: CorpusFiles) -> None:
    for each in source.folders():
        if found := manifests.candidates(each, source.settings.encoding):
            raise DataError(f"{source.path} has a manifest further down: {found[0]}. {_OR_FOLDER}")


def refuse_stray_list(source: CorpusFiles, format: CorpusFormat) -> None:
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


def unread_text_files(source: CorpusFiles, most: int) -> list[str]:
    files = (file for folder in source.folders() for file in manifests.text_files(folder))
    return list(map(str, islice(files, most)))


def _entries(source: CorpusFiles, format: CorpusFormat) -> Iterator[ClipEntry]:
    return (entry for entry in format.read(source) if isinstance(entry, ClipEntry))


def _glance(source: CorpusFiles) -> Iterator[Folder]:
    """Unwatched, or a change in any folder beside a manifest would renew its index."""
    return walk(source.path, FileWatcher(source.watcher.cache))


def _any_sidecar(source: CorpusFiles) -> Path | None:
    found = (path for _, paths in with_sidecars(list(_glance(source))) for path in paths)
    return next(filter(None, found), None)


def _clips(source: CorpusFiles) -> set[str]:
    """By stem, so that copies in other rates and formats count once."""
    return {folded(clip) for folder in _glance(source) for clip in folder.clips}


def _clip(entry: ClipEntry) -> str:
    return clip_name(entry.audio.replace("\\", "/").rpartition("/")[2])


def choose_format(source: CorpusFiles) -> CorpusFormat:
    """The format that the settings name, or else the first that recognises the corpus."""
    name = source.settings.format
    if name is None:
        chosen = _detect_in_folder(source) if source.path.is_dir() else _detect(source)
    elif named := [each for each in FORMATS if each.name == name.lower()]:
        chosen = named[0]
        if chosen.has_manifest and source.manifest is None:
            source.manifest = find_transcripts(source, lambda _: chosen)
    else:
        known = ", ".join(sorted(each.name for each in FORMATS))
        raise SettingsError(f'Unknown corpus format "{name}". Use one of: {known}.')
    for setting in ("columns", "audio_root"):
        if getattr(source.settings, setting) and setting not in chosen.settings:
            raise SettingsError(
                f'{source.path} is a "{chosen.name}" corpus, which has no use for `{setting}`. '
                "Remove that setting, or let `path` name a manifest."
            )
    return chosen


def _detect(source: CorpusFiles) -> CorpusFormat:
    """A corpus of recordings stays one when what was prepared from it is saved into it."""
    ruled_out = PREPARED_FORMATS if _has_recordings(source) else ()
    return next(each for each in FORMATS if each not in ruled_out and each.recognises(source))


def _has_recordings(source: CorpusFiles) -> bool:
    settings = source.settings
    if not source.path.is_dir():
        is_described = bool(settings.columns or settings.audio_root)
        return manifests.is_manifest(source.path, settings.encoding, is_described)
    return (
        any(each.recognises(source) for each in (sovits.FORMAT, kaldi.FORMAT, webdataset.FORMAT))
        or source.manifest is not None
        or any(each.audio for each in source.folders())
    )


def _detect_in_folder(source: CorpusFiles) -> CorpusFormat:
    """Raises where the guess would silently drop transcripts or clips."""
    chosen = _detect(source)
    if chosen is folder.FORMAT:
        refuse_deeper_manifests(source)
        if transcripts := find_transcripts(source, _detect):
            source.manifest = transcripts
            chosen = _detect(source)
    if chosen.has_manifest:
        refuse_stray_list(source, chosen)
    return chosen
