"""Delays slow set-up, such as compiling, until its first use."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Caches the result of `make`. Unlike `functools.cache`, concurrent threads share one call."""
    lock, cached_make = threading.Lock(), functools.cache(make)

    @functools.cache
    @functools.wraps(make)
    def get() -> T:
        with lock:
            return cached_make()

    return get
