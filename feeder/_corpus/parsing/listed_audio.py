"""Tells whether a manifest's ids name audio files, or the manifest has no audio at all."""

from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path

from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import clip_key, stem
from feeder._io.failures import is_passing, read_error
from feeder._io.remote import has_listing, is_url
from feeder._io.urls import as_path, list_children

_AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio")
_MAX_SUBFOLDERS, _MAX_ANCESTORS, _SAMPLE_NAMES = 100, 4, 40


def row_id(manifest: Path | str, row: int) -> str:
    """Names a row that has neither audio nor an id, as in "train/0"."""
    return f"{stem(as_path(str(manifest)).name.removesuffix('.gz')) or 'row'}/{row}"


def names_audio(corpus: CorpusFiles, manifest: Path | str, names: Sequence[str]) -> bool:
    """Looks for some of `names` in all the folders from which listed paths may start."""
    if corpus.settings.audio_root or not has_listing(manifest) or any(map(is_url, names)):
        return True

    @cache
    def children(folder: Path) -> dict[tuple[str, bool], str]:
        try:
            return {(clip_key(name), sub): name for name, sub in list_children(folder).items()}
        except OSError as error:
            if is_passing(error):
                raise read_error(str(folder), error) from error
            return {}

    def exists(folder: Path, name: str) -> bool:
        *parts, last = name.replace("\\", "/").split("/")
        if name.startswith(("/", "~/")):
            folder = Path.home() if parts[0] == "~" else Path("/")
        for part in parts:
            if found := part if part == ".." else children(folder).get((clip_key(part), True)):
                folder /= found
            elif part not in ("", ".", "~"):
                return False
        return "." in children(folder).get((clip_key(last), False), "")

    start = as_path(str(manifest)).parent
    subfolders = sorted(
        name for (_, sub), name in children(start).items() if sub and name[0] != "."
    )
    folders = (
        start,
        *(start / name for name in (*_AUDIO_FOLDERS, *subfolders[:_MAX_SUBFOLDERS])),
        *(start.parent / name for name in _AUDIO_FOLDERS),
        *start.parents[:_MAX_ANCESTORS],
    )
    sample = names[:: len(names) // _SAMPLE_NAMES + 1]
    return any(exists(folder, name) for folder, name in product(folders, sample))
