"""Reads `hf://` URLs, with the functions that remote.py has for other stores.

The Hugging Face Hub limits the number of requests, so a file is downloaded whole into the disk
cache, and its ranges are read from there.
"""

import errno
import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from feeder._core.errors import DataError
from feeder._core.once import once
from feeder._io import disk_cache
from feeder._io.cache_files import locked, read_pieces
from feeder._io.remote import Stamp, StoreUnavailableError, hash_version, status_error

log = logging.getLogger("feeder")

_DOWNLOADS_AT_ONCE = 8  # for all processes that share the cache


def is_hub_url(url: str) -> bool:
    return url.startswith("hf://")


def get_range(url: str, start: int, stop: int, stamp: Stamp | None) -> tuple[memoryview, Stamp]:
    """Return the bytes [start, stop) of the version `stamp`, or else of the current version."""
    cache, stamp = disk_cache.current(), stamp or head(url)
    while True:
        # Another process may evict the file before it is open.
        with suppress(FileNotFoundError), cache.open(_key(url, stamp)) as file:
            file.seek(start)
            return memoryview(file.read(stop - start)), stamp
        stamp = _download(url, stamp)


def head(url: str) -> Stamp:
    return _current_version(url)[0]


def list_objects(url: str, recursive: bool) -> dict[str, Stamp | None]:
    """The files below `url`, by their relative paths. A folder has None."""
    with suppress(FileNotFoundError), _client(url) as (library, uri):
        start = len(uri.path_in_repo) + bool(uri.path_in_repo)
        entries = library.list_repo_tree(
            uri.id, uri.path_in_repo, recursive=recursive, revision=uri.revision, repo_type=uri.type
        )
        found: dict[str, Stamp | None] = {}
        for entry in entries:
            if isinstance(entry, library.RepoFile):
                version = entry.lfs.sha256 if entry.lfs else entry.blob_id
                found[entry.path[start:]] = entry.size, hash_version(version)
            elif not recursive:
                found[entry.path[start:]] = None
        return found
    return {}


def _key(url: str, stamp: Stamp) -> str:
    return f"file {url} {stamp}"


def _current_version(url: str) -> tuple[Stamp, str]:
    """A file's stamp, and the commit at which it has that."""
    with _client(url) as (library, uri):
        if not uri.path_in_repo:  # the caller then lists it, and shows this only if that is empty
            raise IsADirectoryError(errno.EISDIR, "no such repository or revision", url)
        address = library.hf_hub_url(
            uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision
        )
        found = library.get_hf_file_metadata(address, retry_on_errors=True)
    return (found.size, hash_version(found.etag)), found.commit_hash


def _download(url: str, wanted: Stamp) -> Stamp:
    """Put the file's current version into the cache, and return its stamp."""
    cache = disk_cache.current()
    folder = cache.folder / "downloads" / str(zlib.crc32(url.encode()) % _DOWNLOADS_AT_ONCE)
    with locked(folder):
        if cache.has(_key(url, wanted)):
            return wanted
        if cache.is_too_small:
            _warn_cache_is_full()
        stamp, commit = _current_version(url)
        try:
            cache.get(_key(url, stamp), lambda: _pieces(url, commit, folder / "partial"))
        finally:
            shutil.rmtree(folder / "partial", ignore_errors=True)
    return stamp


def _pieces(url: str, commit: str, folder: Path) -> Iterator[bytes]:
    with _client(url) as (library, uri):
        path = library.hf_hub_download(
            uri.id, uri.path_in_repo, repo_type=uri.type, revision=commit, local_dir=folder
        )
    return read_pieces(Path(path).open("rb"))


@contextmanager
def _client(url: str) -> Iterator[tuple[Any, Any]]:
    """Gives the Hub's library and the parsed URL. Errors become `OSError`, as in remote.py."""
    try:
        import huggingface_hub
    except ImportError:
        raise DataError(
            'Reading hf:// needs huggingface_hub. Install it: pip install "speech-feeder[remote]"'
        ) from None
    try:
        uri = huggingface_hub.parse_hf_uri(url)
    except ValueError:
        # Scans also ask for the folders above a repository.
        cause = "not a repository; write the path as hf://datasets/OWNER/NAME"
        raise FileNotFoundError(errno.ENOENT, cause, url) from None
    if uri.is_bucket:
        raise OSError(errno.ENOTSUP, "only repositories of the Hub are read, not buckets", url)
    try:
        yield huggingface_hub, uri
    except Exception as error:
        raise _explain(url, error) from None


def _explain(url: str, error: BaseException) -> OSError:
    # The library's own errors are `OSError`s too, but have no number.
    if isinstance(error, OSError) and error.errno:
        return error
    # A failed download is reported as a miss in the library's cache, with the reply as its cause.
    for each in (error, error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            return status_error(url, response.status_code, response.headers.get("X-Error-Code", ""))
    return StoreUnavailableError(errno.EHOSTUNREACH, "the Hub did not answer", url)


@once
def _warn_cache_is_full() -> bool:
    log.warning(
        "The files from the Hugging Face Hub do not fit into the disk cache, so training would "
        "download a whole file for a single clip. Raise `[server] data_cache_mb` above the size "
        "of the corpus, or copy the corpus to an object store."
    )
    return True
