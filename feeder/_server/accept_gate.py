"""Makes ZeroMQ accept a connection only when the daemon says so, on Linux.

ZeroMQ accepts every connection at once, on a thread of its own, and has no option to limit them.
When no descriptor is left, libzmq 4.3.5 aborts the process on ipc://, and spins on tcp://. Closing
connections afterwards is too late when many come together, and unbinding closes those in use.

That thread waits in epoll. So the gate turns the listening socket's entry there into a one-shot
entry, and arms it once for each connection. The other connections wait in the kernel's backlog.
"""

import ctypes
import os
import re
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

_EPOLLIN, _EPOLLONESHOT, _EPOLL_CTL_MOD = 1, 1 << 30, 3
_EVENT_LAYOUTS = "=IQ4x", "=I4xQ"  # of `struct epoll_event`, which is packed only on x86
_START_SECONDS = 2  # for ZeroMQ's thread to add the entry


class AcceptGate:
    """The entry of a ZeroMQ listening socket in the epoll instance that watches it."""

    def __init__(self, epoll: int, listener: int, pointer: int, layout: str) -> None:
        self.listener = listener
        self._epoll = epoll
        self._pointer = pointer  # ZeroMQ's own data in the entry, which must stay as it is
        self._layout = layout

    @classmethod
    def install(cls, listener: int) -> "AcceptGate | None":
        """Stops ZeroMQ from accepting. Returns None where the system does not show the entry."""
        deadline = time.monotonic() + _START_SECONDS
        while (entries := _epoll_entries()) and time.monotonic() < deadline:
            if entry := entries.get(listener):
                epoll, events, pointer = entry
                if events & _EPOLLIN and pointer:
                    for layout in _EVENT_LAYOUTS:
                        gate = cls(epoll, listener, pointer, layout)
                        gate._set_events(0)
                        if _epoll_entries()[listener][2] == pointer:
                            return gate
                    raise OSError("This system's epoll has an unknown layout")
            time.sleep(0.001)
        return None

    def accept_one(self) -> None:
        self._set_events(_EPOLLIN)

    def _set_events(self, events: int) -> None:
        event = struct.pack(self._layout, events | _EPOLLONESHOT, self._pointer)
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.epoll_ctl(self._epoll, _EPOLL_CTL_MOD, self.listener, event):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))


def _epoll_entries() -> dict[int, tuple[int, int, int]]:
    """Returns the epoll instance, the events and the data of each descriptor that is watched."""
    entries = {}
    for file in Path("/proc/self/fdinfo").glob("*") if sys.platform == "linux" else ():
        with suppress(OSError):
            found = re.findall(r"tfd: *(\d+) +events: *(\w+) +data: *(\w+)", file.read_text())
            for watched, events, data in found:
                entries[int(watched)] = int(file.name), int(events, 16), int(data, 16)
    return entries
