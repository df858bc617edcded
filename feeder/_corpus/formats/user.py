"""Turns a user's reader, named by `format = "module:name"`, into a `CorpusFormat`.

The reader sees only the public types of `feeder.formats`. This module checks what it yields, and
converts that to the entries that the built-in readers yield.
"""

import math
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import numpy as np

from feeder._core.errors import DataError, FeederError
from feeder._core.user_code import UserCode, error_location
from feeder._corpus.entry import ClipEntry, Entries, SkippedClip
from feeder._corpus.numbers import parse_time
from feeder._corpus.parsing.files import CorpusFiles, CorpusFormat
from feeder._corpus.parsing.folders import one_line, walk
from feeder._corpus.settings import CorpusSettings, UserCorpusSettings
from feeder._io.urls import UrlPath, join
from feeder.formats import Corpus, Entry, Skipped

_MAX_INTEGER = 2**31 - 1

# Python imports a module once. If its file is edited later, this process still runs the old code,
# and must not label an index with the new code's version.
_versions_at_import: WeakKeyDictionary[ModuleType, dict[str, str]] = WeakKeyDictionary()


def user_format(settings: CorpusSettings) -> CorpusFormat:
    """Imports the reader that `settings.format` names."""
    assert settings.format is not None
    folder = settings.module_folder if isinstance(settings, UserCorpusSettings) else Path.cwd()
    code = UserCode(settings.format, None, Path(folder), "format")
    read = partial(_read, code.reference, code.target)
    versions = _versions_at_import.setdefault(sys.modules[code.reference.partition(":")[0]], {})
    version = versions.setdefault(code.reference, code.source_version)
    return CorpusFormat(code.reference, lambda _: False, read, ("audio_root",), version=version)


class _CorpusView:
    """Implements `feeder.formats.Corpus`, and remembers what the reader read last."""

    def __init__(self, corpus: CorpusFiles, folder: Path) -> None:
        self._corpus = corpus
        self._folder = folder
        self.last_read: tuple[Path, int] = (corpus.path, 0)
        """A file and a line in it. The line is 0 unless `lines` is in the middle of that file."""

    @property
    def path(self) -> Path:
        return self._corpus.path

    def lines(self, file: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
        path = self.watch(file)
        for number, text in self._corpus.lines(path):
            self.last_read = path, number
            yield number, text
        self.last_read = path, 0

    def files(self, pattern: str = "*") -> Iterator[Path]:
        if "/" in pattern:
            raise ValueError(f'the pattern "{pattern}" must match file names, as "*.wav" does')
        corpus = self._corpus
        for folder in corpus.folders() if corpus.pattern else walk(self._folder, corpus.watcher):
            yield from (folder.path / name for name in folder.files if fnmatchcase(name, pattern))

    def watch(self, file: str | os.PathLike[str]) -> Path:
        path = join(self._folder, file)
        self._corpus.watcher.add(path)
        self.last_read = path, 0
        return path


class _InvalidValueError(Exception):
    """A user's reader yielded a value of the wrong type."""


def _read(name: str, reader: Callable[[Corpus], object], corpus: CorpusFiles) -> Entries:
    folder = corpus.path if corpus.path.is_dir() else corpus.path.parent
    corpus.metadata.path_root = folder
    corpus.watcher.add(corpus.path)  # the reader may open it without the view
    view = _CorpusView(corpus, folder)
    default_file = str(corpus.path)
    for value in _run(name, reader, view):
        file, line = view.last_read
        try:
            if not isinstance(value, Entry | Skipped):
                raise _InvalidValueError(
                    f"{reprlib.repr(value)}, but must yield `feeder.formats.Entry` or `Skipped`"
                )
            listed_in = default_file
            if value.file is not None:
                listed_in = str(join(folder, _path("file", value.file)))
                corpus.watcher.add(listed_in)
            if number := _integer("line", value.line, default=0):
                file, line = Path(listed_in), number
            if isinstance(value, Skipped):
                yield SkippedClip(listed_in, number, str(value.cause))
            else:
                yield _convert(value, listed_in, number)
        except _InvalidValueError as error:
            raise DataError(f"{_failure(name, file, line)}: it gave {error}.") from None


def _run(name: str, reader: Callable[[Corpus], object], view: _CorpusView) -> Iterator[object]:
    """Yields the reader's values, and turns whatever it raises into a `DataError`."""
    try:
        values = reader(view)
        if isinstance(values, Iterable):
            yield from values
            return
    except (Exception, SystemExit) as error:
        location = error_location(error)
        if isinstance(error, FeederError):
            cause = str(error)
        elif isinstance(error, TypeError) and not location:
            cause = f"{error}. A reader takes one argument, a `feeder.formats.Corpus`."
        else:
            cause = f"it raised {type(error).__name__}({str(error)[:500]!r}){location}."
        raise DataError(f"{_failure(name, *view.last_read)}: {cause}") from error
    raise DataError(
        f"{_failure(name, view.path, 0)}: it returned {reprlib.repr(values)}, but must yield "
        "entries or return a list of them."
    )


def _failure(name: str, file: Path, line: int) -> str:
    return f"The reader {name} failed on {file}" + (f", line {line}" if line else "")


def _convert(entry: Entry, file: str, line: int) -> ClipEntry | SkippedClip:
    audio = "" if entry.audio is None else _path("audio", entry.audio)
    if not audio:
        return SkippedClip(file, line, "no audio path")
    start, duration = _seconds("start", entry.start), _seconds("duration", entry.duration)
    for name, seconds in (("start", start), ("duration", duration)):
        if seconds is not None and math.isnan(seconds):
            return SkippedClip(file, line, f'the {name} "{getattr(entry, name)}" is not a time')
    extras = entry.extras
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise _invalid("extras", extras, "a dict whose keys are strings")
    return ClipEntry(
        file=file,
        line=line,
        audio=audio,
        id=_text("id", entry.id),
        text=one_line(_text("text", entry.text)),
        speaker=_text("speaker", entry.speaker),
        language=_text("language", entry.language),
        start=start,
        duration=duration,
        channel=_integer("channel", entry.channel, default=-1),
        extras={str(name): _extra(name, value) for name, value in extras.items()},
    )


def _path(name: str, value: object) -> str:
    if isinstance(value, UrlPath):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value).replace(os.sep, "/")
    if not isinstance(value, str):
        raise _invalid(name, value, "a string or a path")
    return value


def _text(name: str, value: object) -> str:
    """Converts a value as the built-in readers do, so that 3, 3.0 and " 3" are one speaker."""
    if isinstance(value, str):
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, os.PathLike | UrlPath):
        return _path(name, value)
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise _invalid(name, value, "a string or a number")
    return "" if value != value else str(value).removesuffix(".0")  # NaN is pandas' empty cell


def _extra(name: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return _text(f"extras[{name!r}]", value)


def _seconds(name: str, value: object) -> float | None:
    """Returns None for an empty value, and NaN for one that is not a time."""
    text = _text(name, value)
    if isinstance(value, str | None) and not text:
        return None
    return parse_time(text)  # a NaN must not turn a span into the whole recording


def _integer(name: str, value: object, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if 0 <= number <= _MAX_INTEGER:
            return number
    raise _invalid(name, value, f"an integer from 0 to {_MAX_INTEGER:,}")


def _invalid(name: str, value: object, expected: str) -> _InvalidValueError:
    return _InvalidValueError(f"`{name}={reprlib.repr(value)}`, which must be {expected}")
