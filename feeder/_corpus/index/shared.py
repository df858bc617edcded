"""Copies snapshots to and from the place that a corpus's `index` setting names.

    <index>/<key of the settings>/current           the newest snapshot's digest
    <index>/<key of the settings>/<digest>.arrays

The key has the version of the snapshots' format. Only `feeder index` writes here.
"""

import re
from pathlib import Path

from feeder._core.errors import DataError, SettingsError
from feeder._corpus.parsing.path_patterns import split_pattern
from feeder._corpus.settings import CorpusSettings
from feeder._io import remote
from feeder._io.cache_files import read_pieces, write_pieces
from feeder._io.source import open_file
from feeder._io.urls import as_path

_DIGEST = re.compile("[0-9a-f]{32}")


class SharedIndex:
    """The snapshots of one corpus that all nodes can reach, in a folder or an object store."""

    def __init__(self, settings: CorpusSettings, key: str) -> None:
        assert settings.index is not None
        self._settings = settings
        self._root = as_path(settings.index)
        self._folder = self._root / key

    def __str__(self) -> str:
        return str(self._root)

    def current_digest(self) -> str | None:
        try:
            with open_file(self._folder / "current") as file:
                digest = file.read(64).decode("latin-1")
        except FileNotFoundError:
            return None
        return digest if _DIGEST.fullmatch(digest) else None

    def download(self, digest: str, target: Path) -> bool:
        """Return whether there is such a snapshot."""
        if not _DIGEST.fullmatch(digest):
            return False
        try:
            file = open_file(self._folder / f"{digest}.arrays")
            file.peek(1)  # opening an object sends no request
        except FileNotFoundError:
            return False
        write_pieces(target, read_pieces(file))
        return True

    def prepare_upload(self) -> None:
        """Call this before indexing, since a new folder would make the corpus look changed."""
        corpus, _ = split_pattern(self._settings.path)
        if self._root.is_relative_to(str(corpus)) and not any(
            name.startswith(".") for name in self._root.relative_to(str(corpus)).parts
        ):
            raise SettingsError(
                f"`index` is inside {corpus}, so it would be read as a part of that corpus. Give "
                f"it a hidden name, such as {corpus / '.index'}."
            )
        if not remote.is_url(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
        elif not remote.is_writable(str(self._root)):
            raise SettingsError(
                f"Feeder cannot write to {self}. Set `index` to a local folder for this command, "
                "and then upload what that folder holds."
            )

    def upload(self, digest: str, snapshot: Path) -> None:
        # In this order, a reader never finds the name of a snapshot that is not there yet.
        for name, content in ((f"{digest}.arrays", snapshot), ("current", digest.encode())):
            target = self._folder / name
            if not remote.is_url(target):
                pieces = read_pieces(open_file(content)) if isinstance(content, Path) else [content]
                write_pieces(target, pieces)
                continue
            try:
                remote.put(str(target), content)
            except OSError as error:
                raise DataError(f"Cannot write {target}: {error.strerror}.") from None
