"""Defines a corpus format, and the object through which its reader gets at the files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from feeder._core.errors import DataError
from feeder._corpus.entry import CorpusMetadata, Entries, SkippedClip
from feeder._corpus.file_scanner import FileScanner, ScanResult
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing.folders import CorpusFolder, visible_children, walk
from feeder._corpus.parsing.manifests import find_manifest, matched_manifests
from feeder._corpus.parsing.path_patterns import match_folders, split_pattern
from feeder._corpus.settings import CorpusSettings
from feeder._io import text
from feeder._io.remote import has_listing
from feeder._io.source import stat_file

_SAMPLE_FOLDERS = 3


class Shard(NamedTuple):
    """A part of a corpus that is indexed by itself, in any process, and cached until it changes."""

    files: tuple[str, ...]
    """Every file that its entries depend on. The first one names the shard."""
    read: Callable[..., Entries]
    """A module's own function, which is called as `read(corpus, *files, *arguments)`."""
    arguments: tuple[object, ...] = ()
    """Plain values that can be encoded as JSON. They are part of the key in the cache."""


def read_shards(
    shards: Callable[["CorpusFiles"], Iterable[Shard]], corpus: "CorpusFiles"
) -> Entries:
    for shard in shards(corpus):
        for file in shard.files:
            corpus.watcher.add(file)
        yield from shard.read(corpus, *shard.files, *shard.arguments)


class CorpusFormat(NamedTuple):
    """A corpus format: its name, a function that detects it and a function that reads it."""

    name: str
    recognises: Callable[["CorpusFiles"], bool]
    read: Callable[["CorpusFiles"], Entries]
    settings: tuple[str, ...] = ()
    """Which of the settings `columns`, `audio_root` and `split` the reader supports."""
    has_manifest: bool = False
    """Whether the reader reads `CorpusFiles.manifest`."""
    recipe: str | None = None
    """The recipe that `feeder init` offers for this format."""
    version: str | None = None
    """The version of a user's reader. An index that another version built is built again."""
    shards: Callable[["CorpusFiles"], Iterable[Shard]] | None = None
    """Lists the shards, in a format that has them. `read` gives the entries of them all."""


def sharded_format(
    name: str,
    recognises: Callable[["CorpusFiles"], bool],
    shards: Callable[["CorpusFiles"], Iterable[Shard]],
    settings: tuple[str, ...] = (),
) -> CorpusFormat:
    return CorpusFormat(name, recognises, partial(read_shards, shards), settings, shards=shards)


def require_path(path: str, setting: str) -> None:
    remedy = f"Correct the corpus's `{setting}`."
    try:
        stat_file(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        if not has_listing(path):
            remedy += " On a web server, it must name a file or a range such as {000..127}."
        raise DataError(f"{path} does not exist. {remedy}") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


class CorpusFiles:
    """Gives a built-in reader the files of a corpus, and watches what it reads for changes."""

    def __init__(
        self, settings: CorpusSettings, watcher: FileWatcher, scanner: FileScanner | None = None
    ) -> None:
        self.settings = settings
        self.path, self.pattern = split_pattern(settings.path)
        """If the `path` setting is a pattern, `path` is the folder in which it starts."""
        self.watcher = watcher
        self.scanner = scanner or FileScanner(watcher)
        self.metadata = CorpusMetadata()
        if settings.encoding is not None:
            text.check_encoding(settings.encoding)
        if not self.pattern:
            require_path(settings.path, "path")
        if settings.audio_root is not None and has_listing(settings.audio_root):
            require_path(settings.audio_root, "audio_root")
        self._matched = match_folders(self.path, self.pattern, watcher) if self.pattern else []
        self.manifests = matched_manifests(self._matched)
        """The files that the pattern matches, if they are manifests."""

    def lines(self, file: Path | str) -> Iterator[tuple[int, str]]:
        """Yields the number and the text of each line of a manifest that is not blank."""
        self.watcher.add(file)
        return text.read_lines(file, self.settings.encoding)

    def key_value_lines(self, file: Path) -> Iterator[tuple[int, str, str]]:
        """Yields the number, key and value of each line like "key some value"."""
        for number, line in self.lines(file):
            key, *value = line.split(maxsplit=1)
            yield number, key, "".join(value).strip()

    def folders(self, watch: bool = True) -> Iterator[CorpusFolder]:
        """Yields the corpus's folder and all folders below it, in sorted order.

        With a pattern, they hold only what it matches.
        """
        if self.pattern:
            return iter(self._matched)
        if not self.path.is_dir():
            raise DataError(f"{self.path} is a file, but its `format` needs a folder.")
        return walk(self.path, self.watcher if watch else FileWatcher(self.watcher.cache))

    def named_files(self) -> Iterator[CorpusFolder]:
        """Yields the files that `path` names, by folder, until a folder has audio files."""
        if not self.path.is_dir():
            return iter([CorpusFolder(self.path.parent, (), [self.path.name])])
        return takewhile(lambda folder: not folder.audio, self.folders())

    def folder(self, path: Path) -> CorpusFolder:
        """Lists all files of a folder, also those that `path` does not name. It is not watched.

        On a web server, only the named files are known.
        """
        if not has_listing(path):
            named = (folder for folder in self.named_files() if folder.path == path)
            return next(named, CorpusFolder(path, (), []))
        children = sorted(visible_children(path).items())
        return CorpusFolder(path, (), [name for name, is_folder in children if not is_folder])

    def scan(
        self,
        paths: Sequence[str],
        inspect: Callable[[str], ScanResult],
        kind: type[ScanResult],
        name: str,
    ) -> Iterator[ScanResult | SkippedClip]:
        """Calls `inspect` on each file in parallel, and caches the results. See `FileScanner`."""
        return self.scanner.scan(paths, inspect, kind, name)

    def unpack(self, path: str, pieces: Iterable[bytes]) -> str:
        """Writes `pieces`, the decompressed content of `path`, to the cache. Returns its path."""
        return self.scanner.unpack(path, os.path.relpath(path, str(self.path)), pieces)

    def has_file(self, pattern: str) -> bool:
        """Tells whether a name in one of the first folders with audio matches `pattern`."""
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in self._sample_names)

    @cached_property
    def manifest(self) -> Path | None:
        """The file that `path` names, or the one manifest in the folder that it names."""
        if self.manifests:
            return self.manifests[0]
        if not self.path.is_dir():
            return self.path
        return find_manifest(self.folders(), self.settings.encoding)

    @property
    def opening(self) -> str:
        """The first few thousand characters of the manifest."""
        if self.manifest is None:
            return ""
        return text.read_opening(self.manifest, self.settings.encoding).lstrip()

    def require_manifest(self) -> Path:
        if self.manifest is None:
            raise DataError(
                f"{self.path} holds no manifest. Set the corpus's `path` to a manifest file."
            )
        return self.manifest

    @cached_property
    def _sample_names(self) -> list[str]:
        """File names for detection. There are none if a manifest exists, as that is more exact."""
        if self.manifest:
            return []
        with_audio = (folder for folder in self.folders() if folder.audio)
        return [name for each in islice(with_audio, _SAMPLE_FOLDERS) for name in each.files[:100]]
