"""Resolves the audio paths that a manifest lists to files on disk or in a store."""

# This runs for each clip, where pathlib is many times too slow.
# ruff: noqa: PTH111, PTH118, PTH122

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing import audio_search
from feeder._corpus.parsing.audio_search import NameTree, is_bare, usual_folders
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import clip_key, fold_name
from feeder._io.os_errors import raising_if_passing
from feeder._io.remote import SCHEMES, has_listing, is_url
from feeder._io.source import stat_file
from feeder._io.urls import as_path, is_dir, list_children, normalize

_SAMPLE_PATHS = 20
_MIN_TRUSTED_SHARE = 0.25
_ABSOLUTE = re.compile("|".join(("/", "[A-Za-z]:/", *SCHEMES)))
# SpeechBrain's manifests leave the corpus's folder open, as `{data_root}/` or `$data_root/`.
_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|\$\w+)/+")
# Dropping "x/.." from the text of a path would be wrong where x is a link.
_real_folder = lru_cache(maxsize=256)(os.path.realpath)


class AmbiguousNameError(Exception):
    """A name that is listed without its folder fits several files. The message names them."""


def choose_resolver(sample: Sequence[ClipEntry], corpus: CorpusFiles) -> Callable[[str], str]:
    """Returns the function that resolves listed paths, chosen by trying it on `sample`.

    One rule serves all lines, so that files of the same name in different folders are never mixed.
    The function raises `AmbiguousNameError`.
    """
    path_root = corpus.metadata.path_root
    if not sample or not (sample[0].line or path_root):
        return str  # these files were found on disk
    _real_folder.cache_clear()
    manifest = as_path(sample[0].file)
    search = _ResolverSearch(manifest, [entry.audio for entry in sample], corpus.watcher)
    if audio_root := corpus.settings.audio_root:
        resolver, files = search.below(as_path(audio_root))
    else:
        resolver, files = search.around(path_root or manifest.parent)
    corpus.metadata.has_bare_names |= resolver.find_folders is not None
    suffix = os.path.splitext(next(iter(files.values()), "any.wav"))[1]
    return resolver._replace(suffix=suffix if is_audio_name(suffix) else "").resolve


class PathResolver(NamedTuple):
    """A rule that turns each audio path of a manifest into an absolute path."""

    base: str
    """The folder that relative paths start from."""
    prefix: str = ""
    """A leading part of the listed paths that `base` replaces."""
    suffix: str = ""
    """The suffix to add to names that are listed without one."""
    find_folders: Callable[[str], list[str]] | None = None
    """For a name that is listed without its folder: the folders that have such a file."""

    def resolve(self, listed: str) -> str:
        path = _with_slashes(listed).removeprefix(self.prefix)
        if self.find_folders and is_bare(listed) and (folders := self.find_folders(listed)):
            if len(folders) > 1:
                raise AmbiguousNameError(
                    f"the name {listed} fits files in {folders[0]} and in {folders[1]}; list it "
                    "with its folder, or set `audio_root` to the folder that is meant"
                )
            path = f"{folders[0]}/{path}"
        if self.suffix and not is_audio_name(path):
            path += self.suffix
        if not _ABSOLUTE.match(path):
            path = f"{self.base}/{path}"
        if path.startswith(SCHEMES):
            return normalize(path)
        if "/../" in path:
            folder, name = os.path.split(path)
            return os.path.join(_real_folder(folder), name)
        return os.path.normpath(path)


class _Candidate(NamedTuple):
    """A path resolver, and the files that it finds for a sample of a manifest's paths."""

    resolver: PathResolver
    files: dict[str, str]
    """Maps each listed path that was found to its file."""

    def disagrees_with(self, other: "_Candidate") -> bool:
        both = self.files.keys() & other.files.keys()
        return not all(_is_same_file(self.files[path], other.files[path]) for path in both)


class _ResolverSearch:
    """Searches for the path resolver that finds most of a manifest's audio files."""

    def __init__(self, manifest: Path, listed: Sequence[str], watcher: FileWatcher) -> None:
        self._watcher = watcher
        self._manifest = manifest
        self._listed = listed
        self._sample = dict.fromkeys(listed[:: max(1, len(listed) // _SAMPLE_PATHS)])
        self._finder = FuzzyFileFinder()

    def below(self, root: Path) -> _Candidate:
        """Searches in `root`, which may replace a leading part from another machine's paths."""
        first, *others = map(_with_slashes, self._listed)
        prefixes = (first[: slash.end()] for slash in re.finditer("/", first))
        shared = [prefix for prefix in prefixes if all(path.startswith(prefix) for path in others)]
        chosen = self._best(usual_folders(root), ["", *shared])
        if not self._lacks_bare_names(chosen) or not has_listing(root):
            return chosen
        base = as_path(chosen.resolver.base) if chosen.files else None
        return self._with_tree(chosen, audio_search.tree_below(base or root, self._watcher, base))

    def around(self, start: Path) -> _Candidate:
        """Searches the folders near `start`, and then for bare names in the trees below them."""
        chosen = self._near(start)
        base = as_path(chosen.resolver.base)
        if self._lacks_bare_names(chosen):
            if chosen.files and base.is_relative_to(start):
                return self._with_tree(chosen, audio_search.limited_tree(base, self._watcher, base))
            tree = audio_search.tree_around(start, self._listed, self._watcher)
            return self._with_tree(chosen, tree)
        if base.parent == start != base and base not in usual_folders(start):
            # The first lines of a sorted list may all be of one speaker, whose folder this is.
            keys = cache(partial(audio_search.audio_keys, base))
            whole = cache(partial(audio_search.limited_tree, start, self._watcher, base))

            def find_folders(name: str) -> list[str]:
                found = None if clip_key(name) in keys() else whole()
                return found.folders_of(name) if found else []

            return chosen._replace(resolver=chosen.resolver._replace(find_folders=find_folders))
        return chosen

    def _lacks_bare_names(self, chosen: _Candidate) -> bool:
        """If a folder has most of the files, the others may have been moved away on purpose."""
        missing = self._sample.keys() - chosen.files.keys()
        return 2 * sum(map(is_bare, missing)) >= len(self._sample)

    def _with_tree(self, chosen: _Candidate, tree: NameTree | None) -> _Candidate:
        if tree is None:
            return chosen
        found = {
            name: self._finder.find(f"{folders[0]}/{name}") or name
            for name in filter(is_bare, self._sample)
            if (folders := tree.folders_of(name))
        }
        if len(found) < sum(map(is_bare, chosen.files)):
            return chosen
        resolver = chosen.resolver._replace(find_folders=tree.folders_of)
        return _Candidate(resolver, chosen.files | found)

    def _near(self, start: Path) -> _Candidate:
        """Searches in `start`, in its subfolders, and then in the folders above it.

        Toolkits resolve paths from a working folder above the manifest. But a folder up there may
        be another corpus, so its files never replace nearer files of the same name.
        """
        chosen = self._best(usual_folders(start))
        if not chosen.files:
            chosen = self._in_any_subfolder(start) or chosen
        for folders in audio_search.folders_above(start):
            if self._share_found(chosen) == 1:
                break
            farther = self._best(folders)
            if len(farther.files) <= len(chosen.files):
                continue
            if not farther.disagrees_with(chosen):
                chosen = farther
            elif self._share_found(chosen) < _MIN_TRUSTED_SHARE:
                raise self._ambiguity_error(chosen, farther)
        return chosen

    def _in_any_subfolder(self, start: Path) -> _Candidate | None:
        candidates = map(self._try, audio_search.other_subfolders(start))
        fitting = [candidate for candidate in candidates if self._share_found(candidate) > 0.5]
        for other in fitting[1:]:
            if other.disagrees_with(fitting[0]):
                raise self._ambiguity_error(fitting[0], other)
        return fitting[0] if fitting else None

    def _best(self, folders: Sequence[Path], prefixes: Sequence[str] = ("",)) -> _Candidate:
        """Returns the first of the candidates that find the most files."""
        candidates = []
        for prefix, folder in product(prefixes, folders):
            candidates.append(self._try(folder, prefix))
            if self._share_found(candidates[-1]) == 1:
                break
        return max(candidates, key=self._share_found)

    def _try(self, base: Path, prefix: str = "") -> _Candidate:
        resolver = PathResolver(str(base).rstrip("/"), prefix)
        found = {path: self._finder.find(resolver.resolve(path)) for path in self._sample}
        return _Candidate(resolver, {path: file for path, file in found.items() if file})

    def _share_found(self, candidate: _Candidate) -> float:
        return len(candidate.files) / len(self._sample)

    def _ambiguity_error(self, one: _Candidate, other: _Candidate) -> DataError:
        return DataError(
            f"The paths in {self._manifest} fit different files in {one.resolver.base} and in "
            f"{other.resolver.base}. Set the corpus's `audio_root` to the correct folder."
        )


def _is_file(path: str) -> bool:
    """Unlike `os.path.isfile`, this raises for a passing error, or another file could be chosen."""
    with suppress(OSError, ValueError), raising_if_passing(path):
        return stat_file(path).is_regular
    return False


def _is_same_file(one: str, other: str) -> bool:
    return one == other if is_url(one) or is_url(other) else Path(one).samefile(other)


def _with_slashes(listed: str) -> str:
    path = listed.replace("\\", "/")
    if path.startswith(("$", "{")):
        return _PLACEHOLDER.sub("", path)
    if path.startswith("file://"):
        return re.sub(r"^/(?=[A-Za-z]:)", "", unquote(path.removeprefix("file://")))
    return os.path.expanduser(path) if path.startswith("~/") else path


class FuzzyFileFinder:
    """Finds a file whose listed name differs in letter case, Unicode form or audio suffix."""

    def __init__(self) -> None:
        self._folders: dict[str, tuple[str, dict[str, list[str]]]] = {}

    def find(self, path: str) -> str | None:
        if not _is_file(path):
            path = self._match(path)
        return path if _is_file(path) else None

    def _match(self, path: str) -> str:
        """Returns the only file or folder that `path` can mean, or else `path` itself."""
        listed_folder, name = os.path.split(path)
        if not name:
            return path
        folder, children = self._folders.get(listed_folder) or self._list(listed_folder)
        similar = children.get(clip_key(name), [])
        matches = (
            [child for child in similar if child == name]
            or [
                child
                for child in similar
                if fold_name(child) in (fold_name(name), f"{fold_name(name)}.wav")
            ]
            or similar
        )
        return str(as_path(folder) / matches[0]) if len(matches) == 1 else path

    def _list(self, listed: str) -> tuple[str, dict[str, list[str]]]:
        folder = listed if is_dir(listed) else self._match(listed)
        children: dict[str, list[str]] = {}
        with suppress(OSError, ValueError), raising_if_passing(folder):
            for name in list_children(folder):
                children.setdefault(clip_key(name), []).append(name)
        self._folders[listed] = folder, children
        return folder, children
