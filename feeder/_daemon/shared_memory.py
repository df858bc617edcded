"""Memory that the daemon writes, and that trainers on its host may be let to read."""

import contextlib
import errno
import logging
import mmap
import os
import sys
import threading

log = logging.getLogger("feeder")

_SEAL_FUTURE_WRITE = 0x10  # Linux 5.1; `fcntl` lacks the name
_GROWTH_BYTES = 2**21


class SharedMemory:
    """It has no name, so it ends with its last user, and the size of /dev/shm does not bound it.

    Raises OSError where the system has no such thing, or refuses it.
    """

    view: memoryview
    descriptor: int  # read-only, for trainers

    def __init__(self, size: int) -> None:
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError(errno.ENOSYS, "this system has no memfd_create")
        import fcntl

        self._backed = 0
        self._growing = threading.Lock()
        self._has_run_out = False
        with contextlib.ExitStack() as files:
            self._file: int = os.memfd_create("feeder", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            files.callback(os.close, self._file)
            os.ftruncate(self._file, size)
            self.view = memoryview(mmap.mmap(self._file, size))
            self.descriptor = os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY)
            files.callback(os.close, self.descriptor)
            os.fchmod(self._file, 0)  # or it could be opened again through /proc
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, _SEAL_FUTURE_WRITE)
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, seals)
            self._files: contextlib.ExitStack = files.pop_all()

    def back(self, end: int) -> bool:
        """Get the pages up to `end`. One that the system refused on first use would be a SIGBUS."""
        if end > self._backed:
            with self._growing:
                self._grow(min(end + -end % _GROWTH_BYTES, len(self.view)))
        return end <= self._backed

    def close(self) -> None:
        """The memory stays for as long as a view of it does."""
        with self._growing:
            self._files.close()
            self._file = -1

    def _grow(self, end: int) -> None:
        if sys.platform != "linux" or end <= self._backed or self._file < 0:
            return
        try:
            os.posix_fallocate(self._file, self._backed, end - self._backed)
            self._backed = end
        except OSError as error:
            if not self._has_run_out:
                log.warning(
                    "Shared memory ran out at %d MB (%s), so batches beyond that go by the "
                    "socket. Lower `queue_mb`.",
                    *(self._backed >> 20, error.strerror),
                )
            self._has_run_out = True


def try_shared_memory(size: int) -> SharedMemory | None:
    try:
        return SharedMemory(size)
    except (OSError, ValueError) as error:
        log.info("Every batch will go by the socket, as there is no shared memory: %s", error)
        return None
