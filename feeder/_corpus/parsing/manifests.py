"""Finds the manifest in a corpus's folder."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from feeder._codecs.audio import SUFFIXES
from feeder._core.errors import DataError
from feeder._corpus.parsing.folders import Folder, stem
from feeder._io.text import read_opening

AUDIO_SUFFIX = rf"(?i:{'|'.join(map(re.escape, SUFFIXES))})\b"
NO_DOCUMENTATION = r"(?!readme|licen[cs]e|copying|changelog|requirements)"

USUAL_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.csv.gz", "validated.tsv")
_MANIFEST_NAME = re.compile(rf"(?i){NO_DOCUMENTATION}.*\.(txt|csv|tsv|list|lst|jsonl?)(\.gz)?")
# A path to audio at the end of a cell, ids before pipes, or Lhotse's supervisions
_LISTS_CLIPS = re.compile(rf'(?m){AUDIO_SUFFIX} *(["|,;\t]|$)|\A[\w-]+\|\S|"recording_id":')
_MAX_CANDIDATES = 100


def find_manifest(folders: Iterator[Folder], encoding: str | None) -> Path | None:
    """The manifest in the first of a corpus's `folders`, or else one that all audio lies below."""
    folder = next(folders)
    if usual := folder.find(*USUAL_NAMES):
        return usual
    found = candidates(folder, encoding)
    # Lhotse's recordings are read along with their supervisions.
    partners = {
        each.name.replace("supervisions", "recordings")
        for each in found
        if "supervisions" in each.name
    }
    found = [each for each in found if each.name not in partners]
    if found or folder.audio:
        return the_only(found, folder)
    return _further_down(folders)


def the_only(found: Sequence[Path], folder: Folder) -> Path | None:
    """Raises where there are several: taking one, or none, would train on the wrong clips."""
    if len(found) > 1:
        raise DataError(
            f"{folder.path} holds several manifests: {', '.join(each.name for each in found[:8])}. "
            "Let the corpus's `path` name one of them, or set a `format` that needs none."
        )
    return found[0] if found else None


def candidates(folder: Folder, encoding: str | None) -> list[Path]:
    """The files in `folder` that seem to list clips."""
    paths = text_files(folder)
    return [path for path in paths if path.name in USUAL_NAMES or _lists_clips(path, encoding)]


def text_files(folder: Folder) -> list[Path]:
    """Those that are neither documentation nor named after a clip."""
    names = [name for name in folder.files if _MANIFEST_NAME.fullmatch(name)]
    if names:
        clips = {stem(name).partition(".")[0].lower() for name in folder.audio}
        names = [name for name in names if name.partition(".")[0].lower() not in clips]
    return [folder.path / name for name in names[:_MAX_CANDIDATES]]


def _further_down(folders: Iterator[Folder]) -> Path | None:
    """Such as Hugging Face's `train/metadata.csv`, where there is no other split."""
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
    """Whether a file is text that lists clips, by its looks or since its settings say so."""
    opening = glimpse(path, encoding)
    is_text = bool(opening) and "\0" not in opening
    return is_text and (is_described or _LISTS_CLIPS.search(opening) is not None)


def _lists_clips(path: Path, encoding: str | None) -> bool:
    return _LISTS_CLIPS.search(glimpse(path, encoding)) is not None


def glimpse(path: Path, encoding: str | None) -> str:
    """How a text file begins; nothing of any other."""
    try:
        return read_opening(path, encoding) if path.is_file() else ""
    except DataError:
        return ""
