"""Finds the manifest in a corpus's folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from feeder._codecs.audio import SUFFIXES
from feeder._core.errors import DataError, StorageUnavailableError
from feeder._corpus.parsing.folders import CorpusFolder, stem
from feeder._io.text import read_opening

AUDIO_SUFFIX = rf"(?i:{'|'.join(map(re.escape, SUFFIXES))})\b"
SEVERAL_AUDIO_FILES = (
    "several audio files for one clip are not supported; join them, or give each a row"
)
NOT_DOCUMENTATION = r"(?!readme|licen[cs]e|copying|changelog|requirements)"

USUAL_NAMES = (
    "metadata.csv",
    "metadata.jsonl",
    "metadata.csv.gz",
    "validated.tsv",
    "gigaspeech.json",
)
_MANIFEST_NAME = re.compile(
    rf"(?i){NOT_DOCUMENTATION}.*\.(txt|csv|tsv|list|lst|jsonl?|done\.data)(\.gz)?"
)
# This matches an audio path at the end of a cell, an id before a pipe, or a Lhotse supervision.
_LISTS_CLIPS = re.compile(rf'(?m){AUDIO_SUFFIX} *(["|,;\t]|$)|\A[\w-]+\|\S|"recording_id":')
_MAX_CANDIDATES = 100


def find_manifest(folders: Iterator[CorpusFolder], encoding: str | None) -> Path | None:
    """Finds the manifest in the first of `folders`, or else one above all of the audio."""
    folder = next(folders)
    if usual := folder.find(*USUAL_NAMES):
        return usual
    if folder.find("segments.txt") and (transcripts := folder.find("transcripts.txt")):
        return transcripts  # in MLS, the segments name the recordings that the clips were cut from
    found = find_candidates(folder, encoding)
    # Lhotse's recordings are read along with their supervisions.
    recordings = {
        each.name.replace("supervisions", "recordings")
        for each in found
        if "supervisions" in each.name
    }
    found = [each for each in found if each.name not in recordings]
    if found or folder.audio:
        return only_manifest(found, folder)
    return _find_in_subfolders(folders)


def only_manifest(found: Sequence[Path], folder: CorpusFolder) -> Path | None:
    """Raises if several were found, since choosing one or none could train on the wrong clips."""
    if len(found) > 1:
        raise DataError(
            f"{folder.path} holds several manifests: "
            f"{', '.join(each.name for each in found[:8])}. Set the corpus's `path` to one of "
            "them, or set a `format` that needs no manifest."
        )
    return found[0] if found else None


def find_candidates(folder: CorpusFolder, encoding: str | None) -> list[Path]:
    """Returns the files in `folder` that seem to list clips."""
    paths = text_files(folder)
    return [path for path in paths if path.name in USUAL_NAMES or _lists_clips(path, encoding)]


def text_files(folder: CorpusFolder) -> list[Path]:
    """Returns the folder's text files that are neither documentation nor named after a clip."""
    names = [name for name in folder.files if _MANIFEST_NAME.fullmatch(name)]
    if names:
        stems = map(stem, folder.audio) if folder.audio else folder.npy_by_clip
        clips = {each.partition(".")[0].lower() for each in stems}
        names = [name for name in names if name.partition(".")[0].lower() not in clips]
    return [folder.path / name for name in names[:_MAX_CANDIDATES]]


def matched_manifests(folders: Sequence[CorpusFolder]) -> list[Path]:
    """Returns the files that a pattern matched, if all of them are named like manifests."""
    if not all(_MANIFEST_NAME.fullmatch(name) for folder in folders for name in folder.files):
        return []
    return [folder.path / name for folder in folders for name in folder.files]


def _find_in_subfolders(folders: Iterator[CorpusFolder]) -> Path | None:
    """Finds a manifest such as Hugging Face's `train/metadata.csv`, if there is no other split."""
    manifest = None
    for folder in folders:
        if usual := folder.find(*USUAL_NAMES):
            if manifest:
                return None
            manifest = usual
        elif folder.audio and not (manifest and folder.path.is_relative_to(manifest.parent)):
            return None
    return manifest


def is_manifest(path: Path, encoding: str | None, is_described: bool) -> bool:
    """Tells whether a text file lists clips, by its content or because `is_described` says so."""
    opening = try_read_opening(path, encoding)
    is_text = bool(opening) and "\0" not in opening
    return is_text and (is_described or _LISTS_CLIPS.search(opening) is not None)


def _lists_clips(path: Path, encoding: str | None) -> bool:
    return _LISTS_CLIPS.search(try_read_opening(path, encoding)) is not None


def try_read_opening(path: Path, encoding: str | None) -> str:
    """Returns the beginning of a text file, or an empty string for anything else."""
    try:
        return read_opening(path, encoding) if path.is_file() else ""
    except StorageUnavailableError:
        raise
    except DataError:
        return ""
