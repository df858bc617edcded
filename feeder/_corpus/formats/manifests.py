"""Finds the manifest in a corpus's folder."""

import re
from pathlib import Path

from feeder._corpus.audio import SUFFIXES
from feeder._corpus.formats.tree import Folder, stem
from feeder._corpus.text import read_opening
from feeder._errors import DataError

AUDIO_SUFFIX = rf"(?i:{'|'.join(map(re.escape, SUFFIXES))})\b"

_USUAL_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.csv.gz", "validated.tsv")
_MANIFEST_NAME = re.compile(r"(?i)(?!readme|licen[cs]e).*\.(txt|csv|tsv|list|lst|jsonl?)(\.gz)?")
# A path to audio at the end of a cell, ids before pipes, or Lhotse's supervisions
_LISTS_CLIPS = re.compile(rf'(?m){AUDIO_SUFFIX} *(["|,;\t]|$)|\A[\w-]+\|\S|"recording_id":')
_MAX_CANDIDATES = 100


def find_manifest(folder: Folder, encoding: str | None) -> Path | None:
    """Raises where there are several: taking one, or none, would train on the wrong clips."""
    if usual := folder.find(*_USUAL_NAMES):
        return usual
    found = candidates(folder, encoding)
    # Lhotse's recordings are read along with their supervisions.
    partners = {
        each.name.replace("supervisions", "recordings")
        for each in found
        if "supervisions" in each.name
    }
    found = [each for each in found if each.name not in partners]
    if len(found) > 1:
        raise DataError(
            f"{folder.path} holds several manifests: {', '.join(each.name for each in found[:8])}. "
            "Let the corpus's `path` name one of them, or set a `format` that needs none."
        )
    return found[0] if found else None


def candidates(folder: Folder, encoding: str | None) -> list[Path]:
    """The files in `folder` that seem to list clips."""
    names = [name for name in folder.files if _MANIFEST_NAME.fullmatch(name)]
    if names:
        clips = {stem(name).partition(".")[0].lower() for name in folder.audio}
        names = [name for name in names if name.partition(".")[0].lower() not in clips]
    paths = (folder.path / name for name in names[:_MAX_CANDIDATES])
    return [path for path in paths if path.name in _USUAL_NAMES or _lists_clips(path, encoding)]


def _lists_clips(path: Path, encoding: str | None) -> bool:
    try:
        return _LISTS_CLIPS.search(read_opening(path, encoding)) is not None
    except DataError:
        return False
