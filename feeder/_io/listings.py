"""Shows the keys of an object store as folders, and remembers the listings during one scan.

So one listing serves the walk through a corpus, and also the size and version of each object.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from feeder._io import remote
from feeder._io.remote import Stamp

Listing = dict[str, Stamp | None]
"""The names in one folder. An object has its version, and a folder has None."""

_listings: dict[str, Listing] = {}


@contextmanager
def fresh_listings() -> Iterator[None]:
    """Surrounds a scan. It sees the store as it is now, and leaves no listing in memory."""
    _listings.clear()
    try:
        yield
    finally:
        _listings.clear()


def list_folder(url: str) -> Listing:
    """A folder that does not exist is empty. Raises `OSError`."""
    if (listing := _listings.get(url)) is None:
        listing = _listings[url] = _list(url, recursive=False)
    return listing


def list_tree(url: str) -> None:
    """List all folders below `url` together, which takes far fewer requests than one by one."""
    children = list_folder(url)
    if all(stamp or f"{url}/{name}" in _listings for name, stamp in children.items()):
        return
    tree: dict[str, Listing] = {url: {}}
    for path, stamp in _list(url, recursive=True).items():
        folder, _, name = f"{url}/{path}".rpartition("/")
        _add_folder(tree, folder).setdefault(name, stamp)
    _listings.update(tree)


def listed_stamp(url: str) -> Stamp | None:
    """An object's version, if it is known without a request."""
    folder, _, name = url.rpartition("/")
    return _listings.get(folder, {}).get(name)


def look_up(url: str) -> Stamp | Listing:
    """The version of an object, or the listing of a folder. Raises `OSError`."""
    folder, _, name = url.rpartition("/")
    error: OSError = FileNotFoundError(errno.ENOENT, "no such object", url)
    if (siblings := _listings.get(folder)) is not None:
        if stamp := siblings.get(name):
            return stamp
        if name not in siblings:
            raise error
    elif not _listings.get(url) and not folder.endswith(":/"):
        try:
            return remote.head(url)
        except remote.StoreUnavailableError:
            raise
        except FileNotFoundError as missing:
            # Credentials that may read need not be allowed to list.
            with suppress(PermissionError):
                if remote.has_listing(url) and (listing := list_folder(url)):
                    return listing
            raise missing from None
        except OSError:
            # A policy may cover only the keys inside a folder, and a HEAD's reply gives no cause.
            if remote.has_listing(url) and (listing := list_folder(url)):
                return listing
            raise
    if listing := list_folder(url):
        return listing
    raise error


def _list(url: str, recursive: bool) -> Listing:
    if not remote.has_listing(url):
        cause = "a web server has no listing; name a file, or a range such as {000..127}"
        raise OSError(errno.ENOTSUP, cause, url)
    return remote.list_objects(url, recursive)


def _add_folder(tree: dict[str, Listing], url: str) -> Listing:
    if url not in tree:
        tree[url] = {}
        parent, _, name = url.rpartition("/")
        _add_folder(tree, parent)[name] = None
    return tree[url]
