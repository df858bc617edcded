"""A reader's view of a corpus. What is read through it is watched for changes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from feeder._core.errors import DataError
from feeder._corpus.entry import CorpusMetadata, Entries, SkippedClip
from feeder._corpus.file_scanner import FileScanner, Found
from feeder._corpus.file_watcher import FileWatcher
from feeder._corpus.parsing.folders import Folder, walk
from feeder._corpus.parsing.manifests import find_manifest
from feeder._corpus.settings import CorpusSettings
from feeder._io import text

_SAMPLE_FOLDERS = 3


class CorpusFiles:
    def __init__(
        self, settings: CorpusSettings, watch: FileWatcher, examiner: FileScanner | None = None
    ) -> None:
        self.settings = settings
        self.path = Path(settings.path).absolute()
        self.watcher = watch
        self.scanner = examiner or FileScanner(watch)
        self.metadata = CorpusMetadata()
        if settings.encoding is not None:
            text.check_encoding(settings.encoding)
        for name, path in (("path", settings.path), ("audio_root", settings.audio_root)):
            if path is not None and not Path(path).exists():
                raise DataError(f"{path} does not exist. Correct the corpus's `{name}`.")

    def lines(self, file: Path) -> Iterator[tuple[int, str]]:
        """The lines of a manifest that are not blank, with their numbers."""
        self.watcher.add(file)
        return text.read_lines(file, self.settings.encoding)

    def keyed_lines(self, file: Path) -> Iterator[tuple[int, str, str]]:
        """Number, key and value of each line like "key some value"."""
        for number, line in self.lines(file):
            key, *value = line.split(maxsplit=1)
            yield number, key, "".join(value).strip()

    def folders(self) -> Iterator[Folder]:
        """The corpus's folder and all below it, sorted."""
        if not self.path.is_dir():
            raise DataError(f"{self.path} is a file, but its `format` is one for folders.")
        return walk(self.path, self.watcher)

    def scan(
        self, paths: Sequence[str], look: Callable[[str], Found], kind: type[Found], name: str
    ) -> Iterator[Found | SkippedClip]:
        """What `look` finds in each file, in parallel, or found there before. See `Examiner`."""
        return self.scanner.scan(paths, look, kind, name)

    def unpack(self, path: str, pieces: Iterable[bytes]) -> str:
        """The path of a file in the cache that holds `pieces`, the unpacked content of `path`."""
        return self.scanner.unpack(path, os.path.relpath(path, self.path), pieces)

    def has_file(self, pattern: str) -> bool:
        """Whether a name in one of the first folders that hold audio matches `pattern`."""
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in self._sample_names)

    @cached_property
    def manifest(self) -> Path | None:
        """The file that `path` names, or the one manifest in the folder that it names."""
        if not self.path.is_dir():
            return self.path
        return find_manifest(self.folders(), self.settings.encoding)

    @property
    def opening(self) -> str:
        """How the manifest begins."""
        if self.manifest is None:
            return ""
        return text.read_opening(self.manifest, self.settings.encoding).lstrip()

    def require_manifest(self) -> Path:
        if self.manifest is None:
            raise DataError(f"{self.path} holds no manifest. Let the corpus's `path` name one.")
        return self.manifest

    @cached_property
    def _sample_names(self) -> list[str]:
        """Empty where the corpus has a manifest, which knows better than the names do."""
        if self.manifest:
            return []
        with_audio = (folder for folder in self.folders() if folder.audio)
        return [name for each in islice(with_audio, _SAMPLE_FOLDERS) for name in each.files[:100]]


class CorpusFormat(NamedTuple):
    name: str
    recognises: Callable[[CorpusFiles], bool]
    read: Callable[[CorpusFiles], Entries]
    settings: tuple[str, ...] = ()
    """Which of `columns` and `audio_root` it heeds."""
    has_manifest: bool = False
    """Whether it reads `Source.manifest`."""
    recipe: str | None = None
    """The recipe that `feeder init` offers for it."""
