"""Creates Linux's anonymous memory files (memfds), and names the numbers that seal them.

conda's Pythons are built for an old C library, so they lack `os.memfd_create` and the names of the
seals in `fcntl`, even on a system that has both.
"""

import ctypes
import errno
import os
import sys

# These are the same on all processors.
F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4
F_SEAL_FUTURE_WRITE = 0x10  # since Linux 5.1
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2


def create_memory_file(name: str) -> int:
    """Returns the descriptor of an empty file that can be sealed, or raises OSError."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if (create := getattr(libc, "memfd_create", None)) is None:
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    if (descriptor := create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return int(descriptor)
