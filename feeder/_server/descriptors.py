"""The process's limit on open files, and the part of it that clients may not take."""

import math
import os
import sys
from contextlib import suppress

# Not the hard limit itself, which may be a billion: children inherit the limit, and some programs
# loop over all of it. The second value is the most that macOS allows.
_WANTED_LIMITS = 65_536, 10_240
_MAX_RESERVE = 256
_OPEN_FILES = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


def open_file_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if soft == resource.RLIM_INFINITY else soft


def raise_open_file_limit() -> None:
    """Raises the soft limit toward the hard one."""
    if sys.platform == "win32":
        return
    import resource

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for wanted in _WANTED_LIMITS:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft > open_file_limit():
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def has_room(share_of_reserve: float = 1) -> bool:
    """Whether one more descriptor would leave this share of the reserve free.

    The reserve is for reading audio and keys, for starting processes, and for the metrics port.
    """
    if (limit := open_file_limit()) == math.inf:
        return True
    try:
        used = len(os.listdir(_OPEN_FILES))  # noqa: PTH208, as thousands of `Path`s are slow
    except (FileNotFoundError, PermissionError):  # the system does not tell
        return True
    except OSError:
        return False
    return limit - used >= share_of_reserve * min(limit // 4, _MAX_RESERVE)
