"""From a path as someone listed it to the file that they meant."""

# This runs for each clip, where pathlib is many times too slow.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH122, PTH208

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from feeder._codecs.audio import is_audio_name
from feeder._core.errors import DataError
from feeder._corpus.entry import ClipEntry
from feeder._corpus.parsing.files import CorpusFiles
from feeder._corpus.parsing.folders import clip_name, folded

_AUDIO_FOLDERS = ("", "wavs", "wav", "clips", "audio")
_MAX_ANCESTORS = 4
_MAX_SUBFOLDERS = 100
_TRIALS = 20
_REAL_SHARE = 0.25
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class PathResolver(NamedTuple):
    """One way to read all the paths of a manifest."""

    base: str
    """Where relative paths start."""
    prefix: str = ""
    """A leading part of the listed paths that `base` stands in for."""
    suffix: str = ""
    """For names that are listed without one."""

    def locate(self, listed: str) -> str:
        path = _with_slashes(listed).removeprefix(self.prefix)
        if self.suffix and not is_audio_name(path):
            path += self.suffix
        if not _ABSOLUTE.match(path):
            path = f"{self.base}/{path}"
        if "/../" in path:
            folder, name = os.path.split(path)
            return os.path.join(_real_folder(folder), name)
        return os.path.normpath(path)


# Dropping "x/.." from the text of a path would be wrong where x is a link.
_real_folder = lru_cache(maxsize=256)(os.path.realpath)


class _Trial(NamedTuple):
    locator: PathResolver
    files: dict[str, str]
    """What it finds of a sample: listed path -> file."""

    def disagrees_with(self, other: "_Trial") -> bool:
        both = self.files.keys() & other.files.keys()
        return not all(Path(self.files[path]).samefile(other.files[path]) for path in both)


def choose_locator(sample: Sequence[ClipEntry], source: CorpusFiles) -> Callable[[str], str]:
    """One reading serves all lines, so that namesakes never mix."""
    if not sample or not sample[0].line:
        return str  # these files were found on disk
    _real_folder.cache_clear()
    search = _Search(Path(sample[0].file), [entry.audio for entry in sample])
    root = source.settings.audio_root
    locator, files = search.below(Path(root)) if root else search.outwards()
    suffix = os.path.splitext(next(iter(files.values()), "any.wav"))[1]
    return locator._replace(suffix=suffix if is_audio_name(suffix) else "").locate


class _Search:
    """Tries readings of a manifest's paths on a sample of them."""

    def __init__(self, manifest: Path, listed: Sequence[str]) -> None:
        self._manifest = manifest
        self._listed = listed
        self._sample = dict.fromkeys(listed[:: max(1, len(listed) // _TRIALS)])
        self._speller = Speller()

    def below(self, root: Path) -> _Trial:
        """The list may come from another machine, so `root` may stand in for a leading part."""
        first, *others = map(_with_slashes, self._listed)
        leads = (first[: slash.end()] for slash in re.finditer("/", first))
        shared = [lead for lead in leads if all(path.startswith(lead) for path in others)]
        return self._best(root, _AUDIO_FOLDERS, ["", *shared])

    def outwards(self) -> _Trial:
        """Toolkits resolve paths from a working folder above the manifest.

        What is up there may as well be another corpus, so its namesakes never replace nearer files.
        """
        home = self._manifest.parent
        chosen = self._best(home, _AUDIO_FOLDERS)
        if not chosen.files:
            chosen = self._in_any_subfolder(home) or chosen
        for height, root in enumerate(home.parents[:_MAX_ANCESTORS]):
            if self._share(chosen) == 1:
                break
            farther = self._best(root, [""] if height else _AUDIO_FOLDERS)
            if len(farther.files) <= len(chosen.files):
                continue
            if not farther.disagrees_with(chosen):
                chosen = farther
            elif self._share(chosen) < _REAL_SHARE:
                raise self._undecided(chosen, farther)
        return chosen

    def _in_any_subfolder(self, home: Path) -> _Trial | None:
        subfolders = islice(filter(os.path.isdir, home.glob("[!.]*")), _MAX_SUBFOLDERS)
        trials = (self._try(folder) for folder in sorted(subfolders))
        fitting = [trial for trial in trials if self._share(trial) > 0.5]
        for other in fitting[1:]:
            if other.disagrees_with(fitting[0]):
                raise self._undecided(fitting[0], other)
        return fitting[0] if fitting else None

    def _best(self, root: Path, folders: Sequence[str], prefixes: Sequence[str] = ("",)) -> _Trial:
        """The first that finds most."""
        trials = []
        for prefix, folder in product(prefixes, folders):
            trials.append(self._try(root / folder, prefix))
            if self._share(trials[-1]) == 1:
                break
        return max(trials, key=self._share)

    def _try(self, base: Path, prefix: str = "") -> _Trial:
        locator = PathResolver(str(base).rstrip("/"), prefix)
        found = {path: self._speller.find(locator.locate(path)) for path in self._sample}
        return _Trial(locator, {path: file for path, file in found.items() if file})

    def _share(self, trial: _Trial) -> float:
        return len(trial.files) / len(self._sample)

    def _undecided(self, one: _Trial, other: _Trial) -> DataError:
        return DataError(
            f"The paths in {self._manifest} fit different files in {one.locator.base} and in "
            f"{other.locator.base}. Set the corpus's `audio_root` to the folder that is meant."
        )


def _with_slashes(listed: str) -> str:
    path = listed.replace("\\", "/")
    if path.startswith("file://"):
        return re.sub(r"^/(?=[A-Za-z]:)", "", unquote(path.removeprefix("file://")))
    return os.path.expanduser(path) if path.startswith("~/") else path


class Speller:
    """Finds a file that is listed in another letter case or Unicode form, or by another suffix."""

    def __init__(self) -> None:
        self._folders: dict[str, tuple[str, dict[str, list[str]]]] = {}

    def find(self, path: str) -> str | None:
        if not os.path.isfile(path):
            path = self._respell(path)
        return path if os.path.isfile(path) else None

    def _respell(self, path: str) -> str:
        """The one thing on disk that `path` can mean, or else `path` itself."""
        listed_folder, name = os.path.split(path)
        if not name:
            return path
        folder, children = self._folders.get(listed_folder) or self._list(listed_folder)
        kin = children.get(clip_name(name), [])
        matches = (
            [child for child in kin if child == name]
            or [child for child in kin if folded(child) in (folded(name), f"{folded(name)}.wav")]
            or kin
        )
        return os.path.join(folder, matches[0]) if len(matches) == 1 else path

    def _list(self, listed: str) -> tuple[str, dict[str, list[str]]]:
        folder = listed if os.path.isdir(listed) else self._respell(listed)
        children: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            for name in os.listdir(folder):
                children.setdefault(clip_name(name), []).append(name)
        self._folders[listed] = folder, children
        return folder, children
