"""Gets ranges of indexed objects: from a request that began earlier, the disk cache, or the store.

A range that `prefetch` has started stays in memory for as long as its caller keeps the result.
Any thread that reads those bytes meanwhile finds it here.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakValueDictionary

from feeder._io import disk_cache, hub, remote
from feeder._io.remote import Stamp

# At 100 ms for a request, this many give a process 1,280 clips a second.
_MAX_IN_FLIGHT = 128

# Its threads start only when they are needed.
_fetchers = ThreadPoolExecutor(_MAX_IN_FLIGHT, "feeder-fetcher")


class ObjectRange(NamedTuple):
    """The bytes [start, stop) of one version of an object."""

    url: str
    stamp: Stamp
    start: int
    stop: int
    is_cached: bool
    """Whether it is kept in the disk cache."""

    @property
    def key(self) -> str:
        return f"range {self.url} {self.stamp} {self.start} {self.stop}"


class RangeRequest:
    """A request that runs in the background. If nobody keeps it, it is cancelled."""

    __slots__ = ("__weakref__", "future", "nbytes", "range")

    def __init__(self, range: ObjectRange) -> None:
        self.range = range
        self.nbytes = range.stop - range.start
        self.future = _fetchers.submit(_get, range)

    def __del__(self) -> None:
        self.future.cancel()


_requests: WeakValueDictionary[ObjectRange, RangeRequest] = WeakValueDictionary()
_lock = threading.Lock()


def prefetch(range: ObjectRange) -> RangeRequest | None:
    """Start a request, unless the disk cache has the range."""
    if range.is_cached and disk_cache.current().has(range.key):
        return None
    with _lock:
        if (request := _requests.get(range)) is None:
            request = _requests[range] = RangeRequest(range)
    return request


def read(range: ObjectRange) -> tuple[memoryview, Stamp]:
    """Return the bytes, and the version that they come from. Raises `OSError`."""
    request = _requests.get(range) or _find_covering(range)
    # A request that failed earlier says nothing about now: the outage may be over.
    if request is None or (request.future.done() and request.future.exception()):
        return _get(range)
    data, stamp = request.future.result()
    return data[range.start - request.range.start : range.stop - request.range.start], stamp


def _find_covering(range: ObjectRange) -> RangeRequest | None:
    if range.is_cached:  # such ranges never overlap
        return None
    with _lock:
        for other, request in _requests.items():
            if other.start <= range.start < range.stop <= other.stop and other[:2] == range[:2]:
                return request
    return None


def _get(range: ObjectRange) -> tuple[memoryview, Stamp]:
    if hub.is_hub_url(range.url):
        return hub.get_range(range.url, range.start, range.stop, range.stamp)
    cache = disk_cache.current() if range.is_cached else None
    if cache and (data := cache.read(range.key)) is not None:
        return data, range.stamp
    data, stamp = remote.get_range(range.url, range.start, range.stop)
    if cache and stamp == range.stamp:
        cache.write(range.key, bytes(data))
    return data, stamp
