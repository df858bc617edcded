"""Tells whether a manifest's ids name audio files, or the manifest has no audio at all."""

from collections.abc import Sequence
from functools import cache
from itertools import chain, product
from pathlib import Path

from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing import audio_search
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import clip_key, stem
from feeder._io.failures import is_passing, read_error
from feeder._io.remote import has_listing, is_url
from feeder._io.urls import as_path, list_children

_SAMPLE_NAMES = 40


def row_id(manifest: Path | str, row: int) -> str:
    """Names a row that has neither audio nor an id, as in "train/0"."""
    return f"{stem(as_path(str(manifest)).name.removesuffix('.gz')) or 'row'}/{row}"


def names_audio(corpus: CorpusFiles, manifest: Path | str, names: Sequence[str]) -> bool:
    """Like `finds_audio`, but also true if the user has said where audio is, or it is remote."""
    if corpus.settings.audio_root or not has_listing(manifest) or any(map(is_url, names)):
        return True
    return finds_audio(corpus, manifest, names)


def finds_audio(corpus: CorpusFiles, manifest: Path | str, names: Sequence[str]) -> bool:
    """Looks for some of `names` in all the places where listed paths are looked for."""
    start = as_path(corpus.settings.audio_root or str(as_path(str(manifest)).parent))
    if not has_listing(start):
        return False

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

    folders = (
        *audio_search.usual_folders(start),
        *audio_search.other_subfolders(start),
        *chain.from_iterable(audio_search.folders_above(start)),
    )
    sample = names[:: len(names) // _SAMPLE_NAMES + 1]
    if any(exists(folder, name) for folder, name in product(folders, sample)):
        return True
    # The folders near a table of texts or tokens are not watched, as they may change all the time.
    tree = audio_search.tree_around(start, names, FileWatcher(corpus.watcher.cache))
    # Somewhere in a tree, a few files may be named like ids by chance.
    return tree is not None and 2 * sum(bool(tree.folders_of(x)) for x in sample) > len(sample)
