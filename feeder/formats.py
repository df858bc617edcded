"""The types for writing a reader of your own corpus format.

A reader is a function that takes a `Corpus`, and yields an `Entry` or a `Skipped` for each clip.
A config names it with `format = "module:name"`. docs/guides/own-format.md has a complete example.
"""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Protocol

__all__ = ["Corpus", "Entry", "Skipped"]


@dataclass(frozen=True, slots=True)
class Entry:
    """One clip of a corpus, as a user's reader lists it."""

    audio: str | PathLike[str]
    """The audio file. A relative path starts from the corpus's folder, or from `audio_root`."""
    _: KW_ONLY
    id: str | int | None = None
    """A unique name. The default is the audio path, relative to the corpus's folder."""
    text: str | None = None
    speaker: str | int | None = None
    language: str | None = None
    start: float | None = None
    """Where the clip begins in the audio file, in seconds."""
    duration: float | None = None
    """The clip's length in seconds. Give `start` too, or the whole file is used."""
    channel: int | None = None
    """The channel to use, counted from 0. By default all channels are averaged."""
    extras: Mapping[str, str | float | None] = field(default_factory=dict)
    """Extra columns by name. Their values are stored as text."""
    file: str | PathLike[str] | None = None
    """The file that lists the clip, for reports. The default is the corpus's `path`."""
    line: int | None = None
    """The line in `file`, counted from 1."""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A clip that a user's reader leaves out, with the cause that `feeder check` reports."""

    cause: str
    _: KW_ONLY
    file: str | PathLike[str] | None = None
    """The file that lists the clip. The default is the corpus's `path`."""
    line: int | None = None
    """The line in `file`, counted from 1."""


class Corpus(Protocol):
    """Gives a user's reader the files of a corpus, and watches them for changes.

    The reader runs again when `path`, or anything that these methods were used on, has changed.
    Relative paths start from the corpus's folder: `path`, or the folder that holds that file.
    """

    @property
    def path(self) -> Path:
        """The corpus's `path` setting, as an absolute path to a file or a folder."""

    def lines(self, file: str | PathLike[str]) -> Iterator[tuple[int, str]]:
        """Yields the number (from 1) and the text of each line that is not blank.

        The file is decoded like any manifest, and the text has no line end.
        """

    def files(self, pattern: str = "*") -> Iterator[Path]:
        """Yields the files at any depth of the corpus's folder whose names match `pattern`.

        The order is the same on every machine. Hidden files and folders are left out.
        """

    def watch(self, file: str | PathLike[str]) -> Path:
        """Returns the absolute path of a file that the reader is about to open by itself."""
