"""From a path as someone listed it to the file that they meant."""

# This runs for each clip, where pathlib is many times too slow.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH122, PTH208

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from feeder._corpus.audio import is_audio_name
from feeder._corpus.entry import Entry
from feeder._corpus.formats import Source

_AUDIO_FOLDERS = ("", "wavs", "wav", "clips", "audio")
_MAX_ANCESTORS = 4
_TRIALS = 20
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Locator(NamedTuple):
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


def choose_locator(sample: Sequence[Entry], source: Source) -> Callable[[str], str]:
    """The reading that finds most files. One serves all lines, so that namesakes never mix."""
    if not sample or not sample[0].line:
        return str  # these files were found on disk
    listed = [entry.audio for entry in sample]
    trials = listed[:: max(1, len(listed) // _TRIALS)]
    speller = Speller()
    _real_folder.cache_clear()
    found = {}
    for locator in _readings(listed, Path(sample[0].file).parent, source.settings.audio_root):
        found[locator] = [file for path in trials if (file := speller.find(locator.locate(path)))]
        if len(found[locator]) == len(trials):
            break
    best = max(found, key=lambda locator: len(found[locator]))
    suffix = os.path.splitext(found[best][0])[1] if found[best] else ".wav"
    return best._replace(suffix=suffix if is_audio_name(suffix) else "").locate


def _readings(listed: Sequence[str], home: Path, audio_root: str | None) -> Iterator[Locator]:
    """The plainest first. Toolkits resolve paths from a working folder above the manifest."""
    roots = [Path(audio_root)] if audio_root else [home, *home.parents[:_MAX_ANCESTORS]]
    prefixes = [""]
    if audio_root:  # the list may come from another machine
        first, *others = map(_with_slashes, listed)
        leads = (first[: slash.end()] for slash in re.finditer("/", first))
        prefixes += [lead for lead in leads if all(path.startswith(lead) for path in others)]
    for prefix in prefixes:
        for root in roots:
            for folder in _AUDIO_FOLDERS if root in roots[:2] else [""]:
                yield Locator(str(root / folder).rstrip("/"), prefix)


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
        kin = children.get(_stem(name), [])
        matches = (
            [child for child in kin if child == name]
            or [child for child in kin if _folded(child) in (_folded(name), f"{_folded(name)}.wav")]
            or kin
        )
        return os.path.join(folder, matches[0]) if len(matches) == 1 else path

    def _list(self, listed: str) -> tuple[str, dict[str, list[str]]]:
        folder = listed if os.path.isdir(listed) else self._respell(listed)
        children: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            for name in os.listdir(folder):
                children.setdefault(_stem(name), []).append(name)
        self._folders[listed] = folder, children
        return folder, children


def _stem(name: str) -> str:
    return _folded(name.rpartition(".")[0] if is_audio_name(name) else name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
