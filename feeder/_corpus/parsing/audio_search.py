"""Says in which folders a manifest's audio is looked for, and finds bare names below them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from feeder._codecs.audio import is_audio_name
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing.folders import CorpusFolder, clip_key, is_visible, walk
from feeder._io.os_errors import raising_if_passing
from feeder._io.remote import has_listing, is_url
from feeder._io.urls import is_dir, list_children

_AUDIO_FOLDERS = ("wavs", "wav", "clips", "audio")
_MAX_ANCESTORS = 4
_MAX_SUBFOLDERS = 100
_MAX_UNRELATED_FOLDERS = 200
_FOLDERS_PER_AUDIO_FOLDER = 8  # as in <speaker>/<book>/, where only the last level has audio


def usual_folders(root: Path) -> list[Path]:
    """`root`, and its subfolders whose names say that they hold audio."""
    return [root, *(root / name for name in _AUDIO_FOLDERS)]


def other_subfolders(start: Path) -> list[Path]:
    # A listing says which children are folders, which saves a call for each audio file.
    with suppress(OSError):
        names = (x for x, is_folder in list_children(start).items() if is_folder and x[0] != ".")
        return sorted(start / name for name in islice(names, _MAX_SUBFOLDERS))
    return []


def folders_above(start: Path) -> list[list[Path]]:
    """The folders to try at each level above `start`, nearest first."""
    above = enumerate(start.parents[:_MAX_ANCESTORS])
    return [[root] if height else usual_folders(root) for height, root in above]


def is_bare(listed: str) -> bool:
    return "/" not in listed and "\\" not in listed


class NameTree:
    """Knows which folders of a tree hold an audio file of each name."""

    def __init__(self, folders: Iterable[CorpusFolder], base: Path | None = None) -> None:
        """Ignores a folder that shares a name with `base`, as it has other versions of files."""
        self._first: dict[str, str] = {}
        self._others: dict[str, list[str]] = {}
        in_base = audio_keys(base) if base else set()
        for folder in folders:
            path, keys = str(folder.path), set(map(clip_key, folder.audio))
            if folder.path == base or in_base.isdisjoint(keys):
                for key in keys:
                    if self._first.setdefault(key, path) is not path:
                        self._others.setdefault(key, []).append(path)

    def folders_of(self, name: str) -> list[str]:
        key = clip_key(name)
        return [self._first[key], *self._others.get(key, ())] if key in self._first else []


def audio_keys(folder: Path) -> set[str]:
    return set(map(clip_key, filter(is_audio_name, _children(folder))))


def tree_below(root: Path, watcher: FileWatcher, base: Path | None = None) -> NameTree:
    """Lists the whole tree below a folder that is known to be the corpus's."""
    return NameTree(_walk(root, watcher, at_once=True) if is_dir(root) else (), base)


def tree_around(start: Path, names: Sequence[str], watcher: FileWatcher) -> NameTree | None:
    """Finds the nearest tree that has any of `names`, for a manifest in `start`.

    That is below its audio folders, below `start` itself, or below the audio folders beside it.
    Only the first are surely the corpus's. Elsewhere the search is short, unless it finds a name.
    """
    keys = {clip_key(name) for name in names if is_bare(name)}
    if not keys or not has_listing(start):
        return None
    own, beside = (_audio_folders(each) for each in (start, start.parent))
    tree = NameTree(folder for root in own for folder in _walk(root, watcher, at_once=True))
    if any(map(tree.folders_of, names)):
        return tree
    if _has_any(start, keys, watcher):
        return limited_tree(start, watcher)
    if roots := [root for root in beside if _has_any(root, keys, watcher)]:
        return NameTree(folder for root in roots for folder in _walk(root, watcher, at_once=True))
    return None


def limited_tree(root: Path, watcher: FileWatcher, base: Path | None = None) -> NameTree | None:
    """Like `tree_below`, but gives up on a tree that is mostly not audio, such as a home folder."""
    allowance = _MAX_UNRELATED_FOLDERS

    def folders() -> Iterator[CorpusFolder]:
        nonlocal allowance
        for folder in _walk(root, own, at_once=root.parent != root):  # never a whole bucket
            allowance += _FOLDERS_PER_AUDIO_FOLDER if folder.audio else -1
            if (allowance := min(allowance, _MAX_UNRELATED_FOLDERS)) < 0:
                return
            yield folder

    own = FileWatcher(watcher.cache)
    tree = NameTree(folders(), base)
    if allowance < 0:
        return None  # in a part of the tree, a name may only seem to be unique
    _keep_watching(own, watcher)
    return tree


def _has_any(root: Path, keys: set[str], watcher: FileWatcher) -> bool:
    own = FileWatcher(watcher.cache)
    folders = islice(_walk(root, own, at_once=False), _MAX_UNRELATED_FOLDERS)
    if any(not keys.isdisjoint(map(clip_key, folder.audio)) for folder in folders):
        return True
    if len(own.stamps) < _MAX_UNRELATED_FOLDERS:
        _keep_watching(own, watcher)  # the files may still arrive
    return False


def _keep_watching(own: FileWatcher, watcher: FileWatcher) -> None:
    for path, stamp in own.stamps.items():
        watcher.stamps.setdefault(path, stamp)


def _audio_folders(parent: Path) -> list[Path]:
    """Those that exist. One that is a link to another counts once."""
    found = filter(is_dir, usual_folders(parent)[1:])
    return list({each if is_url(each) else os.path.realpath(each): each for each in found}.values())


def _walk(root: Path, watcher: FileWatcher, at_once: bool) -> Iterator[CorpusFolder]:
    return walk(root, watcher, _children, at_once)


def _children(folder: Path) -> dict[str, bool]:
    """A folder that may not be listed is empty, since it need not belong to the corpus."""
    with suppress(OSError), raising_if_passing(folder):
        return {name: each for name, each in list_children(folder).items() if is_visible(name)}
    return {}
