"""Shows the keys of an object store as folders, and remembers the listings during one scan.

So one listing serves the walk through a corpus, and also the size and version of each object.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from feeder._io import hub, remote
from feeder._io.remote import Stamp

Listing = dict[str, Stamp | None]
"""The names in one folder. An object has its version, and a folder has None."""

_PAGE_KEYS = 1000  # the most that S3 sends in one reply

_listings: dict[str, Listing] = {}
_looked_up: dict[str, Stamp | OSError] = {}
_scans: list[None] = []  # one item for each that is running, on any thread


@contextmanager
def fresh_listings() -> Iterator[None]:
    """Surrounds a scan. It sees the store as it is now, and asks each question only once."""
    _forget()
    _scans.append(None)
    try:
        yield
    finally:
        _scans.pop()
        if not _scans:
            _forget()


def list_folder(url: str) -> Listing:
    """A folder that does not exist is empty. Raises `OSError`."""
    if (listing := _listings.get(url)) is None:
        listing = _list(url, recursive=False)
        if _scans:
            _listings[url] = listing
    return listing


def list_tree(url: str) -> None:
    """List all folders below `url` together, which takes far fewer requests than one by one."""
    children = list_folder(url).items() if _scans else ()
    if all(stamp or f"{url}/{name}" in _listings for name, stamp in children):
        return
    tree: dict[str, Listing] = {url: {}}
    for path, stamp in _list(url, recursive=True).items():
        folder, _, name = f"{url}/{path}".rpartition("/")
        _add_folder(tree, folder).setdefault(name, stamp)
    _listings.update(tree)


def object_pages(url: str) -> Iterator[dict[str, Stamp]]:
    """Yields the objects in a folder by URL, and perhaps those below it. Raises `OSError`.

    Each page is requested when it is needed and is not kept, so the folder may be of any size.
    """
    if url in _listings or hub.is_hub_url(url):
        yield {f"{url}/{name}": stamp for name, stamp in list_folder(url).items() if stamp}
        return
    with remote.explain_errors(url):
        store, prefix = remote.locate(url)
        bucket = url.removesuffix(prefix).rstrip("/")
        for page in store.list(prefix, chunk_size=_PAGE_KEYS):
            yield {f"{bucket}/{meta['path']}": remote.stamp_of(meta) for meta in page}


def listed_stamp(url: str) -> Stamp | None:
    """An object's version, if it is known without a request."""
    folder, _, name = url.rpartition("/")
    return _listings.get(folder, {}).get(name)


def look_up(url: str) -> Stamp | Listing:
    """The version of an object, or the listing of a folder. Raises `OSError`."""
    folder, _, name = url.rpartition("/")
    found: Stamp | OSError = FileNotFoundError(errno.ENOENT, "no such object", url)
    if (siblings := _listings.get(folder)) is not None:
        if name not in siblings:
            raise FileNotFoundError(errno.ENOENT, "no such object", url)
        found = siblings[name] or found
    elif not folder.endswith(":/") and not _listings.get(url):
        found = _looked_up.get(url) or _head(url)
    if not isinstance(found, OSError):
        return found
    # The HEAD of a folder may be refused too, if a policy covers only the keys inside it.
    try:
        if remote.has_listing(url) and (listing := list_folder(url)):
            return listing
    except PermissionError:
        # Credentials that may read need not be allowed to list.
        if folder.endswith(":/") or not isinstance(found, FileNotFoundError):
            raise
    raise found


def _head(url: str) -> Stamp | OSError:
    found: Stamp | OSError
    try:
        with remote.stopping_scans(url):
            found = (hub.head if hub.is_hub_url(url) else remote.head)(url)
    except OSError as error:
        found = error
    if _scans:
        _looked_up[url] = found
    return found


def _list(url: str, recursive: bool) -> Listing:
    if not remote.has_listing(url):
        cause = "a web server cannot list its files; name a file, or a range such as {000..127}"
        raise OSError(errno.ENOTSUP, cause, url)
    with remote.stopping_scans(url):
        return (hub.list_objects if hub.is_hub_url(url) else remote.list_objects)(url, recursive)


def _forget() -> None:
    _listings.clear()
    _looked_up.clear()


def _add_folder(tree: dict[str, Listing], url: str) -> Listing:
    if url not in tree:
        tree[url] = {}
        parent, _, name = url.rpartition("/")
        _add_folder(tree, parent)[name] = None
    return tree[url]
