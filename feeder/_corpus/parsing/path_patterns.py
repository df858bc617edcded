"""Expands a corpus's `path` that has wildcards, braces or NeMo's `_OP_` and `_CL_`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from pathlib import Path
from typing import cast

from braceexpand import braceexpand

from feeder._core.errors import DataError
from feeder._core.parallel import parallel_map
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing.folders import CorpusFolder, visible_children, walk
from feeder._io.failures import read_error
from feeder._io.remote import PARALLEL_REQUESTS, has_listing, is_url
from feeder._io.source import stat_file
from feeder._io.urls import UrlPath, as_path

_WILDCARD = re.compile(r"[*?[]")
_SPECIAL = re.compile(r"[*?[{]|_OP_")
_MAX_ALTERNATIVES = 1_000_000


def split_pattern(path: str) -> tuple[Path, str]:
    """Returns the folder where a pattern starts and the pattern, or else the path and "".

    A name that exists as it is written, such as "take [2]", is never a pattern.
    """
    whole = as_path(path).absolute()
    for each in (*reversed(whole.parents), whole)[1:]:
        if _SPECIAL.search(each.name) and not (has_listing(each) and as_path(each).exists()):
            root = cast(Path, UrlPath(str(each.parent), True)) if is_url(path) else each.parent
            return root, whole.relative_to(root).as_posix()
    return whole, ""


def match_folders(root: Path, pattern: str, watcher: FileWatcher) -> list[CorpusFolder]:
    """Returns `root` and folders below it in sorted order, with only the files that match.

    A folder that matches is taken whole. Each alternative of a brace must match something, so
    that a missing shard is never passed over.
    """
    try:
        braced = re.sub(r"_OP_(.+?)_CL_", r"{\1}", pattern)
        alternatives = list(islice(braceexpand(braced, escape=False), _MAX_ALTERNATIVES + 1))
    except ValueError:  # a brace is not closed
        raise _no_match_error(root, pattern, pattern) from None
    if len(alternatives) > _MAX_ALTERNATIVES:
        raise DataError(f"{root / pattern} names over {_MAX_ALTERNATIVES:,} paths. Correct it.")
    matcher = _Matcher(watcher)
    matches: Iterator[list[tuple[Path, bool]]]
    if has_listing(root):
        matches = (list(matcher.match(root, each.split("/"))) for each in alternatives)
    elif _WILDCARD.search(pattern):
        raise DataError(
            f"{root / pattern} has a wildcard, but a web server cannot list its files. Name a "
            "file, or a range such as {000..127}."
        )
    else:
        paths = [root / each for each in alternatives]
        matches = parallel_map(matcher.find_on_web, paths, PARALLEL_REQUESTS, None)

    names: dict[Path, set[str]] = {root: set()}
    for alternative, found in zip(alternatives, matches, strict=True):
        if not found:
            raise _no_match_error(root, pattern, alternative)
        for path, is_folder in found:
            if is_folder:
                names |= {each.path: set(each.files) for each in walk(path, watcher)}
            else:
                names.setdefault(path.parent, set()).add(path.name)
    folders = [CorpusFolder(at, at.relative_to(root).parts, sorted(names[at])) for at in names]
    if has_listing(root):
        folders = [replace(each, unmatched=matcher.other_files(each)) for each in folders]
    return sorted(folders, key=lambda folder: folder.parts)


class _Matcher:
    """Finds paths, each with whether it is a folder, and watches what the result depends on."""

    def __init__(self, watcher: FileWatcher) -> None:
        self._watcher = watcher
        self._children = cache(visible_children)

    def match(self, folder: Path, parts: Sequence[str]) -> Iterator[tuple[Path, bool]]:
        first, *rest = parts
        if first == "**" and rest:
            for each in walk(folder, self._watcher):
                yield from self.match(each.path, rest)
            return
        self._watcher.add(folder)
        children = self._children(folder)
        if first in children or not _WILDCARD.search(first):
            names = [first] if first in children else []
        else:
            names = [name for name in children if fnmatchcase(name, first)]
        for name in names:
            if not rest:
                yield folder / name, children[name]
            elif children[name]:
                yield from self.match(folder / name, rest)

    def find_on_web(self, path: Path) -> list[tuple[Path, bool]]:
        self._watcher.add(path)
        try:
            stat_file(path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise read_error(str(path), error) from None
        return [(path, False)]

    def other_files(self, folder: CorpusFolder) -> list[str]:
        files = {name for name, is_folder in self._children(folder.path).items() if not is_folder}
        return sorted(files.difference(folder.files))


def _no_match_error(root: Path, pattern: str, alternative: str) -> DataError:
    part = "" if alternative == pattern else f", which is part of {pattern}"
    return DataError(f"Nothing matches {root / alternative}{part}. Correct the corpus's `path`.")
