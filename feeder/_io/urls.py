"""Lets code that handles a corpus's paths take URLs too."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from io import BufferedReader, TextIOWrapper
from pathlib import Path, PurePosixPath
from typing import Any, cast

from feeder._core.errors import SettingsError
from feeder._io import listings
from feeder._io.os_errors import raising_if_passing
from feeder._io.remote import SCHEMES, has_listing, is_url
from feeder._io.source import open_file, stat_file

_ANY_URL = re.compile(r"[A-Za-z][\w+]+://")
# Where there is a listing, a question mark without a "=" after it is a wildcard.
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*=.*")


def as_path(path: str | Path) -> Path:
    """Like `Path(path)`. A URL gives a `UrlPath`, which has the methods that readers use."""
    return cast(Path, UrlPath(str(path))) if is_url(path) else Path(path)


def join(folder: Path, path: str | os.PathLike[str]) -> Path:
    """Like `folder / path`, where `path` may be a URL."""
    return as_path(str(path)) if is_url(path) else folder / path


def parse_url(path: str) -> str | None:
    """Checks and normalises a URL that a user gave. Returns None for a local path."""
    if not _ANY_URL.match(path):
        return None
    if cause := unusable_url(path):
        raise SettingsError(f"{cause}.")
    return normalize(path)


def unusable_url(url: str) -> str | None:
    """Says why a URL is refused. Paths are stored and logged, so none may hold a credential."""
    shown = _SECRETS.sub("", url if has_listing(url) else url.partition("?")[0])
    if not is_url(url):
        return f"{shown} is not supported; use a local path, or one of {', '.join(SCHEMES)}"
    if shown != url:
        return (
            f"{shown} was given with a password or a query, which would get into logs and the "
            "index; remove it, or use s3://, gs://, az:// or hf:// with credentials from the "
            "environment"
        )
    return None


def normalize(url: str) -> str:
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath('/' + key.lstrip('/')).rstrip('/')}"


def is_file(path: str) -> bool:
    return UrlPath(path).is_file() if is_url(path) else os.path.isfile(path)  # noqa: PTH113


def is_dir(path: str | Path) -> bool:
    """Unlike `Path.is_dir`, this is also false where access is denied."""
    return as_path(path).is_dir() if is_url(path) else os.path.isdir(path)  # noqa: PTH112


def list_children(folder: str | Path) -> dict[str, bool]:
    """Maps each name in `folder` to whether it is a folder. Raises `OSError`."""
    if is_url(folder):
        return {name: not stamp for name, stamp in listings.list_folder(str(folder)).items()}
    with os.scandir(folder) as children:
        return {child.name: _is_folder(child) for child in children}


def _is_folder(child: os.DirEntry[str]) -> bool:
    try:
        with raising_if_passing(child.path):
            return child.is_dir()
    except OSError:  # for example, a link that points to itself
        return False


@dataclass(frozen=True, order=True)
class UrlPath:
    """A URL with the attributes of a `Path` that only read.

    It is not `os.PathLike`, so a library that would open it as a local file refuses it.
    """

    url: str
    is_folder: bool = field(default=False, compare=False)
    """Set for what is known to be a folder, since a web server cannot be asked."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, other: str | os.PathLike[str]) -> Path:
        if is_url(other) or Path(other).is_absolute():
            return as_path(str(other))
        return as_path(normalize(f"{self.url}/{Path(other).as_posix()}"))

    def __rtruediv__(self, _: object) -> "UrlPath":
        return self

    def joinpath(self, *names: str) -> Path:
        return self / "/".join(names)

    @property
    def parent(self) -> "UrlPath":
        folder = self.url.rpartition("/")[0]
        return self if folder.endswith(":/") else UrlPath(folder, is_folder=True)

    @property
    def parents(self) -> tuple["UrlPath", ...]:
        return () if self.parent == self else (self.parent, *self.parent.parents)

    @property
    def parts(self) -> tuple[str, ...]:
        scheme, _, host, *names = self.url.split("/")
        return f"{scheme}//{host}", *names

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> Path:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Path:
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: object) -> bool:
        return f"{self.url}/".startswith(f"{other}/")

    def relative_to(self, other: object) -> PurePosixPath:
        return PurePosixPath(self.url).relative_to(str(other))

    def as_posix(self) -> str:
        return self.url

    def absolute(self) -> "UrlPath":
        return self

    resolve = absolute

    def exists(self) -> bool:
        return self.is_folder or self._is_regular() is not None

    def is_file(self) -> bool:
        return not self.is_folder and self._is_regular() is True

    def is_dir(self) -> bool:
        return self.is_folder or self._is_regular() is False

    def iterdir(self) -> Iterator["UrlPath"]:
        children = sorted(list_children(self.url).items())
        return (UrlPath(f"{self.url}/{name}", is_folder) for name, is_folder in children)

    def glob(self, pattern: str) -> Iterator["UrlPath"]:
        first, _, rest = pattern.partition("/")
        try:
            children = list(self.iterdir())
        except OSError:
            return
        if first == "**":
            yield from self.glob(rest or "*")
            rest = pattern
        for child in children:
            if fnmatchcase(child.name, first) and (child.is_folder or not rest):
                yield from child.glob(rest) if rest else [child]

    def open(self, mode: str = "r", **options: Any) -> BufferedReader | TextIOWrapper:
        if mode.strip("rbt"):
            raise ValueError(f"{self.url} is read-only")
        file = open_file(self.url)
        return file if "b" in mode else TextIOWrapper(file, **options)

    def read_bytes(self) -> bytes:
        with open_file(self.url) as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        with TextIOWrapper(open_file(self.url), encoding) as file:
            return file.read()

    def _is_regular(self) -> bool | None:
        # Without the right to list, S3 refuses access to a key that does not exist.
        try:
            return stat_file(self.url).is_regular
        except OSError:
            return None
