"""Chooses a corpus's format: the one that its settings name, or one detected from its files.

Detection raises an error where a guess would silently ignore a manifest, transcripts or most of the
audio.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from feeder._core.errors import DataError, FeederError, SettingsError, StorageUnavailableError
from feeder._corpus.entry import ClipEntry, Entries
from feeder._corpus.formats import (
    FORMATS,
    PREPARED_FORMATS,
    RECORDING_FORMATS,
    arrays,
    delimited,
    folder,
    parquet,
)
from feeder._corpus.formats.folder import holds_codes, with_sidecars
from feeder._corpus.formats.user import user_format
from feeder._corpus.parsing import manifests
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import CorpusFolder, clip_key, fold_name
from feeder._corpus.parsing.guess_columns import is_prose
from feeder._corpus.parsing.schema import role_of
from feeder._corpus.parsing.tables import DelimitedFile

_T = TypeVar("_T")

_SAMPLE_ENTRIES = 100
_LIST_FOLDERS = ("transcript", "transcripts", "etc")  # as in AISHELL and Festvox, beside `wav`
_TRANSCRIPTS_NAME = re.compile(r"(?i)trans|te?xt|prompt|label|meta|script|utt|sentence|list")
_REMEDY = (
    'Set the corpus\'s `path` to that manifest, or set format = "folder" to read the audio '
    "without it."
)


def choose_format(corpus: CorpusFiles) -> CorpusFormat:
    """Returns the format that the settings name, or else the first that recognises the corpus."""
    name = corpus.settings.format
    if name is None:
        is_folder = corpus.path.is_dir() and not corpus.manifests
        chosen = _detect_in_folder(corpus) if is_folder else _detect(corpus)
    elif corpus.settings.has_user_reader:
        chosen = user_format(corpus.settings)
    elif named := [each for each in FORMATS if each.name == name.lower()]:
        chosen = named[0]
        if chosen.has_manifest and corpus.manifest is None:
            corpus.manifest = _find_transcripts(corpus, lambda _: chosen)
    else:
        known = ", ".join(sorted(each.name for each in FORMATS))
        raise SettingsError(
            f'Unknown corpus format "{name}". Use one of: {known}. '
            'A reader of your own is named as "module:name".'
        )
    for setting in ("columns", "audio_root", "split"):
        if getattr(corpus.settings, setting) and setting not in chosen.settings:
            raise SettingsError(
                f'{corpus.path} is a "{chosen.name}" corpus, which does not use `{setting}`. '
                "Remove that setting, or set `path` to a manifest."
            )
    return _for_pattern(corpus, chosen) if corpus.pattern and chosen.has_manifest else chosen


def unread_text_files(corpus: CorpusFiles, limit: int) -> list[str]:
    """Lists text files that might hold the transcripts of a corpus that was read without any."""
    files = (file for each in corpus.folders() for file in manifests.text_files(each))
    return list(map(str, islice(files, limit)))


def _for_pattern(corpus: CorpusFiles, format: CorpusFormat) -> CorpusFormat:
    """Lets a format that reads one manifest read all that a pattern matches."""
    manifest = corpus.require_manifest()
    if not any(manifest.name in each.files for each in corpus.folders()):
        raise DataError(
            f"{corpus.settings.path} does not match {manifest}, which lists the clips. {_REMEDY}"
        )
    if len(folders := {each.parent for each in corpus.manifests}) > 1:
        raise DataError(
            f"{corpus.settings.path} matches manifests in {len(folders)} folders, whose audio "
            "paths may be relative to different folders. Give each folder a [corpora.NAME] table."
        )

    def for_each(function: Callable[[CorpusFiles], Iterable[_T]], _: CorpusFiles) -> Iterator[_T]:
        for file in corpus.manifests or [manifest]:
            part = copy(corpus)
            part.manifest = file
            yield from function(part)

    def read_one(part: CorpusFiles) -> Entries:
        yield from format.read(part)
        metadata = part.metadata
        metadata.columns_by_manifest[str(part.manifest)], metadata.columns = metadata.columns, {}

    return format._replace(
        read=lambda each: for_each(read_one, each),
        shards=format.shards and partial(for_each, format.shards),
    )


def _detect(corpus: CorpusFiles) -> CorpusFormat:
    """Returns the first format that recognises the corpus.

    A corpus of recordings keeps its format when prepared features are saved into its folder.
    """
    ruled_out = PREPARED_FORMATS if _has_recordings(corpus) else ()
    chosen = next(each for each in FORMATS if each not in ruled_out and each.recognises(corpus))
    return folder.FORMAT if chosen is arrays.FORMAT and holds_codes(corpus) else chosen


def _has_recordings(corpus: CorpusFiles) -> bool:
    settings = corpus.settings
    if not corpus.path.is_dir():
        is_described = bool(settings.columns or settings.audio_root)
        is_manifest = manifests.is_manifest(corpus.path, settings.encoding, is_described)
        return is_manifest or parquet.recognises(corpus)
    return (
        any(each.recognises(corpus) for each in RECORDING_FORMATS)
        or corpus.manifest is not None
        or any(each.audio for each in corpus.folders())
    )


def _detect_in_folder(corpus: CorpusFiles) -> CorpusFormat:
    """Detects a folder's format, and raises if that would silently drop transcripts or clips."""
    chosen = _detect(corpus)
    if chosen is folder.FORMAT:
        _check_no_deeper_manifest(corpus)
        if transcripts := _find_transcripts(corpus, _detect):
            corpus.manifest = transcripts
            chosen = _detect(corpus)
    if chosen.has_manifest:
        _check_manifest_covers_folder(corpus, chosen)
    return chosen


def _find_transcripts(
    corpus: CorpusFiles, detect: Callable[[CorpusFiles], CorpusFormat]
) -> Path | None:
    """Finds the text file that holds the clips' texts, by reading the start of each candidate.

    Returns None for a folder in which clips have their own transcript files.
    """
    top = next(corpus.folders())
    files = manifests.text_files(top)
    below = (top.path / name for name in _LIST_FOLDERS if not corpus.pattern)
    files += [x for at in below if at.is_dir() for x in manifests.text_files(corpus.folder(at))]
    if not files or _any_sidecar(corpus):
        return None
    clips = _clip_keys(corpus)
    if not clips:
        return _find_table_without_audio(corpus, files, detect)

    def holds_texts(file: Path) -> bool:
        candidate = _candidate(corpus, file)
        if not (entries := _first_entries(candidate, detect)):
            return False
        # A log may have lines such as "a01: converted to 16 kHz." too.
        is_keyed = detect(candidate) is delimited.FORMAT and DelimitedFile(candidate, file).form
        if is_keyed and not _TRANSCRIPTS_NAME.search(file.stem):
            return False
        texts = [entry.text for entry in entries if entry.text and _clip_key_of(entry) in clips]
        is_named = "text" in map(role_of, re.findall(r"\w+", candidate.opening[:200]))
        return 2 * len(texts) > len(entries) and (is_named or is_prose(texts))

    return manifests.only_manifest(list(filter(holds_texts, files)), top)


def _find_table_without_audio(
    corpus: CorpusFiles, files: list[Path], detect: Callable[[CorpusFiles], CorpusFormat]
) -> Path | None:
    """Finds the file of tokens or texts in a folder that has no other clips."""
    if corpus.settings.optional or any(each.npy_by_clip for each in _walk_unwatched(corpus)):
        return None

    def holds_clips(file: Path) -> bool:
        entries = _first_entries(_candidate(corpus, file), detect)
        # A tokenizer's or a model's settings may have lists too, but they are a single object.
        is_table = len(entries) > 1 or not file.name.lower().endswith(".json")
        return is_table and any(entry.arrays or not entry.audio for entry in entries)

    return manifests.only_manifest(list(filter(holds_clips, files)), next(corpus.folders()))


def _candidate(corpus: CorpusFiles, file: Path) -> CorpusFiles:
    return CorpusFiles(msgspec.structs.replace(corpus.settings, path=str(file)), corpus.watcher)


def _first_entries(
    corpus: CorpusFiles, detect: Callable[[CorpusFiles], CorpusFormat]
) -> list[ClipEntry]:
    """Returns none if the corpus cannot be read."""
    try:
        return list(islice(_entries(corpus, detect(corpus)), _SAMPLE_ENTRIES))
    except StorageUnavailableError:
        raise
    except FeederError:
        return []


def _check_no_deeper_manifest(corpus: CorpusFiles) -> None:
    for each in corpus.folders():
        if found := manifests.find_candidates(each, corpus.settings.encoding):
            raise DataError(f"{corpus.path} has a manifest in a subfolder: {found[0]}. {_REMEDY}")


def _check_manifest_covers_folder(corpus: CorpusFiles, format: CorpusFormat) -> None:
    """Raises if the manifest may be some other list, such as a list of bad files."""
    manifest = corpus.require_manifest()
    sample = list(islice(_entries(corpus, format), _SAMPLE_ENTRIES))
    if not sample:
        return
    has_text = any(entry.text for entry in sample)
    if not has_text and (sidecar := _any_sidecar(corpus)):
        raise DataError(
            f"{manifest} lists clips without text, though the folder has transcripts such as "
            f"{sidecar}. {_REMEDY}"
        )
    if manifest.name.lower() not in manifests.USUAL_NAMES:
        unlisted = _clip_keys(corpus)
        total, unsupported = len(unlisted), 0
        for entry in format.read(corpus):
            if isinstance(entry, ClipEntry):
                unlisted.discard(_clip_key_of(entry))
            elif entry.cause == manifests.SEVERAL_AUDIO_FILES:
                unsupported += 2
            if 2 * (len(unlisted) - unsupported) <= total:
                return
        raise DataError(
            f"{manifest} lists only {total - len(unlisted):,} of the {total:,} clips in "
            f"{corpus.path}. {_REMEDY}"
        )


def _entries(corpus: CorpusFiles, format: CorpusFormat) -> Iterator[ClipEntry]:
    return (entry for entry in format.read(corpus) if isinstance(entry, ClipEntry))


def _walk_unwatched(corpus: CorpusFiles) -> Iterator[CorpusFolder]:
    """Walks the folders without watching them, so that unrelated changes rebuild no index."""
    return corpus.folders(watch=False)


def _any_sidecar(corpus: CorpusFiles) -> Path | None:
    found = (path for _, paths in with_sidecars(list(_walk_unwatched(corpus))) for path in paths)
    return next(filter(None, found), None)


def _clip_keys(corpus: CorpusFiles) -> set[str]:
    """Names the folder's clips by stem, so that copies in other rates and formats count once."""
    return {fold_name(clip) for each in _walk_unwatched(corpus) for clip in each.clips}


def _clip_key_of(entry: ClipEntry) -> str:
    return clip_key(entry.audio.replace("\\", "/").rpartition("/")[2])
