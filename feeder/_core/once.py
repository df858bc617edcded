"""Slow set-up, such as compiling, that is done on first use."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, which alone would let threads that arrive together each make one."""
    lock, made = threading.Lock(), functools.cache(make)

    @functools.cache
    @functools.wraps(make)
    def get() -> T:
        with lock:
            return made()

    return get
